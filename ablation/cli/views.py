"""What the commands print. Names and causes are users' text, so nothing is read as markup."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console

from ablation.printable import printable
from ablation.study.budget.estimates import price_plan
from ablation.study.launch.schedule import is_alive
from ablation.study.record.ledger import Attempt
from ablation.study.record.plan import Job, Plan
from ablation.study.record.results import MODEL
from ablation.study.record.study import Study


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, screen: Console | None = None) -> None:
    (screen or console()).print(printable(text, keep="\n"))


def show_plan(plan: Plan) -> None:
    config, price = plan.config, price_plan(plan)
    where = "Slurm" if plan.slurm is not None else f"{plan.workers} worker(s) here"
    say(f"{config.model.name} ({plan.parameters:,} parameters), task {config.task.name}")
    say(f"{plan.device.upper()}, {where}, {config.runtime.world_size} device(s) a run; seeds {_listed(plan.seeds)}\n")
    rows = [("stage", "arm", "runs", "options")]
    for arm in plan.arms:
        runs = len(plan.seeds) if plan.trains(arm.stage) and not arm.interpreted else 0
        note = "  (interpreted: gated only)" if arm.interpreted else "" if runs else "  (gated only)"
        options = " ".join(arm.gates or arm.overrides) or "the baseline"
        rows.append((str(arm.stage), arm.name, str(runs), options + note))
    say(_table(rows))
    training = max(0.0, price.allowance - config.runtime.world_size * plan.estimate.startup)
    counts = sorted(int(training / step) for step in plan.estimate.steps.values())
    spread = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
    fits = f"at most {config.budget.steps}" if config.budget.steps else f"about {spread}"
    prices = [
        ("estimated price", "hours", ""),
        ("base evaluation, gate, timing", _hours(price.checks), ""),
        ("training", _hours(price.runs * price.allowance), f"{price.runs} runs x {price.allowance:,.0f} s allowance"),
        ("final evaluations", _hours(price.runs * price.evaluation_reserve), f"x {price.evaluation_reserve:,.0f} s"),
        ("contingency", _hours(price.contingency), "for restarts"),
        ("total", f"{config.budget.hours:.3f}", f"device-hours; {fits} steps a run"),
    ]
    say(f"\n{_table(prices)}\nThe allowance is settled from measured costs before the first run.")
    for warning in plan.warnings:
        say(f"Warning: {warning}")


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
            note = f"Not matched: {mismatches[job.name]}" if mismatches[job.name] else note
        seconds = f"{sum(attempt.device_seconds for attempt in attempts):.0f}"
        rows.append((job.name, state, str(len(attempts)), seconds, steps, success, (note or "").partition("\n")[0]))
    say(f"{study.plan.command}\n\n{_table(rows)}\n")
    states = Counter(row[1] for row in rows[1:] if study.plan.jobs[row[0]].kind == "run")
    say(f"Runs: {_listed(f'{count} {state}' for state, count in states.items())}.")
    hours = study.plan.config.budget.hours
    kinds = _listed(f"{kind} {_hours(seconds)}" for kind, seconds in study.spending.items() if seconds) or "nothing yet"
    left = hours - study.spent_hours
    say(f"Budget: {study.spent_hours:.3f} of {hours:g} device-hours spent ({kinds}), {left:.3f} left.")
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
    if result.status == "completed":
        say(
            f"{result.steps} steps in {result.device_seconds:.0f} device-seconds. Held-out success, base -> trained: "
            f"sampled {result.base_held_out_sampled:.3f} -> {result.held_out_sampled:.3f}, "
            f"greedy {result.base_held_out_greedy:.3f} -> {result.held_out_greedy:.3f}."
        )
        say(f"Model: {study.folder / MODEL}" if (study.folder / MODEL).is_dir() else f"Results: {study.folder}")


def _state(study: Study, job: Job, slurm_queue: set[str] | None) -> str:
    attempts = study.attempts_of(job)
    if job.kind == "gate" and job.option in study.gates:
        return "passed" if study.gates[job.option].passed else "failed"
    if attempts:
        return _attempt_state(attempts[-1], slurm_queue)
    unneeded = job.kind == "timing" and len(study.contenders) < 2
    return "skipped" if unneeded or study.refusal or (job.kind == "run" and study.exclusion(job.arm)) else "waiting"


def _attempt_state(attempt: Attempt, slurm_queue: set[str] | None) -> str:
    if attempt.ending:
        requeued = attempt.ending.status == "interrupted" and attempt.slurm_job in (slurm_queue or ())
        return "queued" if requeued else attempt.ending.status
    if not is_alive(attempt, slurm_queue):
        return "interrupted"
    return "running" if attempt.last_charge else "queued"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never cut or wrapped, so that the output can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:.3f}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
