"""What the commands print. Names and causes are users' text, so nothing is read as markup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rich.console import Console

from ablation.records import Evaluation
from ablation.report.scoring_warnings import scoring_warnings
from ablation.study.budget.terms import OVERDRAFT
from ablation.study.launch.schedule import is_alive
from ablation.study.record.ledger import Attempt
from ablation.study.record.plan import Job
from ablation.study.record.results import MODEL, RunResult
from ablation.study.record.study import Study
from ablation.study.record.waves import Addition
from ablation.text.columns import columns
from ablation.text.printable import printable

T = TypeVar("T")


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, screen: Console | None = None) -> None:
    (screen or console()).print(printable(text, keep="\n"))


def under_headings(by_setting: Mapping[str, T]) -> Iterator[T]:
    """Names each setting before what is said of it. A study without settings has the name "", and gets no heading."""
    for name, value in by_setting.items():
        if name:
            say(f"With {name}:")
        yield value
        if name:
            say("")


def show_addition(addition: Addition, screen: Console | None = None, setting: str = "") -> None:
    if addition.choices:
        say("Tuning has chosen on dev.", screen)
    for wave in addition.waves:
        what = "Tuning" if wave.purpose == "tuning" else f"Stage {wave.stage}, look {wave.look}"
        say(
            f"{what}{f', with {setting}' if setting else ''}: {_listed(wave.arms)}, on {len(wave.seeds)} seeds.", screen
        )
        if wave.rule_changed:
            say("The scoring rule has changed, so the baseline runs again, and only new runs decide this look.", screen)


def success_words(result: RunResult) -> str:
    """How a completed run did."""
    if result.split == "dev":
        return f"dev success {result.dev_success:.3f}"
    final = "" if result.held_out_curve is None else f" over the curve, {result.final_success:.3f} at the end"
    return f"held-out success {result.held_out_success:.3f}{final}"


def show_status(study: Study, slurm_queue: set[str] | None) -> None:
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
    say(f"Runs: {_listed(f'{count} {state}' for state, count in states.items())}.")
    hours = study.plan.budget_hours
    kinds = (
        _listed(f"{kind} {in_hours(seconds)}" for kind, seconds in study.spending.items() if seconds) or "nothing yet"
    )
    left = hours - study.spent_hours
    say(f"Budget: {study.spent_hours:.3f} of {hours:.4g} device-hours spent ({kinds}), {left:.3f} left.")
    if settlement := study.settlement:
        say(f"Allowance: {settlement.allowance:,.0f} device-seconds a run.")
        if settlement.winner:
            say(f"Stage-1 winner: {settlement.winner}. {settlement.reason}")
    if study.refusal or study.control.cancelled:
        say(study.refusal or "The study was cancelled. `ablate resume` goes on with it.")


def show_problems(study: Study) -> None:
    for job in study.plan.jobs.values():
        if (ending := study.last_ending(job)) and ending.status != "completed":
            say(f"{job.name} {ending.status}: {ending.cause}\n  See {study.attempts_of(job)[-1].log}")


def show_single_result(study: Study) -> None:
    result = study.runs[0].result
    show_problems(study)
    for warning in filter(None, (*study.plan.warnings, study.runs[0].mismatch)):
        say(f"Warning: {warning}")
    if study.spent_hours > (1 + OVERDRAFT) * study.plan.budget_hours:
        say(f"Warning: it spent {study.spent_hours:.4g} device-hours, over its budget of {study.plan.budget_hours:g}.")
    for warning in scoring_warnings(study):
        say(warning)
    if result.status != "completed":
        return
    spent = f"{result.steps} steps in {result.device_seconds:.0f} device-seconds."
    if result.split == "dev":
        say(f"{spent} The sweeper gets its {success_words(result)}; no held-out item was read.")
    else:
        base = study.base_for(result.scoring_rule)
        before, after = base and base.evaluation, study.runs[0].evaluation
        curve = "" if result.held_out_curve is None else f" Over the curve: {result.held_out_curve:.3f}."
        if before and after:
            say(f"{spent} Held-out success, base -> trained: {_change(before, after)}.{curve}")
            for name, suite in after.suites.items():
                say(f"The suite {name}: {_change(before.suites[name], suite)}.")
        elif after:
            say(f"{spent} It reached {success_words(result)}.")
    say(f"Model: {study.folder / MODEL}" if (study.folder / MODEL).is_dir() else f"Results: {study.folder}")


def _change(before: Evaluation, after: Evaluation) -> str:
    return _listed(f"{metric} {before.success(metric):.3f} -> {after.success(metric):.3f}" for metric in after.metrics)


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


def in_hours(seconds: float) -> str:
    return f"{seconds / 3600:.3f}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
