"""`ablate status DIR`: runs, states and budget. It changes nothing, so it is safe at any time."""

from argparse import ArgumentParser
from collections import Counter
from pathlib import Path

from ablation.cli.views import in_hours, say, success_words, under_headings
from ablation.errors import UsageError
from ablation.study.launch import slurm
from ablation.study.launch.schedule import is_alive
from ablation.study.record.ledger import Attempt
from ablation.study.record.plan import Job
from ablation.study.record.study import Study
from ablation.study.store import read_sweep
from ablation.text import columns


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate status", description="Show a study's jobs, their states and the budget.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    sweep, queue = read_sweep(parser.parse_args(argv).folder), None
    if sweep.first.plan.slurm is not None:
        try:
            queue = slurm.queue()
        except UsageError as error:
            say(f"{error} States are as last recorded.")
    say(f"{sweep.first.plan.command}\n")
    for study in under_headings(sweep.studies):
        _show_status(study, queue)
        if refusal := slurm.last_refusal(study):
            waits = queue is not None and slurm.has_step(sweep.studies.values())
            say(f"{refusal}\n{'A step job will try again.' if waits else '`ablate resume` tries again.'}")
    if sweep.has_settings:
        say(f"In all: {sweep.spent_hours:.3f} of {sweep.budget_hours:g} device-hours spent.")
    return 0


def _show_status(study: Study, slurm_queue: set[str] | None) -> None:
    mismatches = {run.job.name: run.mismatch for run in study.runs}
    rows = [("job", "state", "attempts", "device s", "steps", "held-out", "note")]
    for job in study.plan.jobs.values():
        attempts, ending = study.attempts_of(job), study.last_ending(job)
        state, steps, success = _state(study, job, slurm_queue), "", ""
        note = ending.cause if ending else None
        if job.kind == "run":
            result = study.result_of(job)
            steps = str(result.steps) if attempts else ""
            success = "" if result.held_out_success is None else f"{result.held_out_success:.3f}"
            note = result.cause if state == "skipped" else note
            if result.status == "completed" and (result.split == "dev" or result.held_out_curve is not None):
                note = success_words(result)
            note = f"Not matched: {mismatches[job.name]}" if mismatches[job.name] else note
        seconds = f"{sum(attempt.device_seconds for attempt in attempts):.0f}"
        rows.append((job.name, state, str(len(attempts)), seconds, steps, success, (note or "").partition("\n")[0]))
    say(f"{columns(rows)}\n")
    states = Counter(row[1] for row in rows[1:] if study.plan.jobs[row[0]].kind == "run")
    say(f"Runs: {', '.join(f'{count} {state}' for state, count in states.items())}.")
    hours = study.plan.budget_hours
    kinds = (
        ", ".join(f"{kind} {in_hours(seconds)}" for kind, seconds in study.spending.items() if seconds) or "nothing yet"
    )
    left = hours - study.spent_hours
    say(f"Budget: {study.spent_hours:.3f} of {hours:.4g} device-hours spent ({kinds}), {left:.3f} left.")
    if settlement := study.settlement:
        say(f"Allowance: {settlement.allowance:,.0f} device-seconds a run.")
        if settlement.winner:
            say(f"Stage-1 winner: {settlement.winner}. {settlement.reason}")
    if study.refusal or study.control.cancelled:
        say(study.refusal or "The study was cancelled. `ablate resume` goes on with it.")


def _state(study: Study, job: Job, slurm_queue: set[str] | None) -> str:
    attempts = study.attempts_of(job)
    if job.kind == "gate" and job.option in study.gates:
        return "passed" if study.gates[job.option].passed else "failed"
    if attempts:
        return _attempt_state(attempts[-1], slurm_queue)
    unneeded = job.kind == "timing" and len(study.contenders) < 2
    return "skipped" if unneeded or study.refusal or (job.kind == "run" and study.reason_to_skip(job)) else "waiting"


def _attempt_state(attempt: Attempt, slurm_queue: set[str] | None) -> str:
    if attempt.ending:
        requeued = attempt.ending.status == "interrupted" and attempt.slurm_job in (slurm_queue or ())
        return "queued" if requeued else attempt.ending.status
    if not is_alive(attempt, slurm_queue):
        return "interrupted"
    return "running" if attempt.last_charge else "queued"
