"""Live progress: a line when a job ends, and under those what is running and the budget that is left."""

import time
from collections.abc import Iterable, Iterator

from rich.live import Live
from rich.text import Text

from ablation.cli.views import console, say, show_addition, success_words
from ablation.records import STEPS
from ablation.report.scoring_warnings import FIRST_STEPS, constant_terms, early_warning
from ablation.report.text import counted
from ablation.storage.files import read_lines
from ablation.study.record.ledger import Attempt
from ablation.study.record.study import Study

_TERMINAL_SECONDS = 1.0
_LOG_SECONDS = 30.0  # between progress lines when the output is a file or a pipe
_SHOWN_JOBS = 12


def watch(pictures: Iterator[Study]) -> None:
    screen = console()
    seen: set[str] | None = None
    shown_at, settled = time.monotonic(), False
    announced: int | None = None  # additions to the plan
    terms = _TermWatch()
    with Live(console=screen, auto_refresh=False, transient=True, redirect_stderr=False) as live:
        for study in pictures:
            ended = {attempt.folder.name: attempt for attempt in study.attempts if attempt.ending}
            just_ended = sorted(ended.keys() - seen) if seen is not None else []
            for name in just_ended:
                say(f"{_ending_line(study, ended[name])}  ({_budget_left(study)})", screen)
            seen = set(ended)
            for warning in terms.new_warnings(study, [*study.open_attempts, *(ended[name] for name in just_ended)]):
                say(warning, screen)
            for addition in study.plan.additions[announced:] if announced is not None else ():
                show_addition(addition, screen)
            announced = len(study.plan.additions)
            if not settled and (settlement := study.settlement) and not settlement.refusal:
                settled = True
                say(f"From the measured costs, each run gets {settlement.allowance:,.0f} device-seconds.", screen)
            if time.monotonic() - shown_at >= (_TERMINAL_SECONDS if screen.is_terminal else _LOG_SECONDS):
                shown_at = time.monotonic()
                if screen.is_terminal:
                    live.update(Text("\n".join(_progress_lines(study))), refresh=True)
                else:
                    say("; ".join(_progress_lines(study)), screen)


class _TermWatch:
    """Names each term of the reward once, at the first run whose first steps it did not vary in."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._past_first_steps: set[str] = set()  # runs that need not be read again

    def new_warnings(self, study: Study, attempts: Iterable[Attempt]) -> Iterator[str]:
        for attempt in attempts:
            job = study.plan.jobs[attempt.reservation.job]
            if job.kind != "run" or not attempt.last_charge or job.name in self._past_first_steps:
                continue
            if (result := study.result_of(job)).steps >= FIRST_STEPS:
                self._past_first_steps.add(job.name)
            if study.plan.single and result.status == "completed":  # it is about to end with its warnings
                continue
            for term in sorted(constant_terms(result).keys() - self._named):
                self._named.add(term)
                yield early_warning(term, "the run" if study.plan.single else job.name, result)


def _ending_line(study: Study, attempt: Attempt) -> str:
    job, ending = study.plan.jobs[attempt.reservation.job], attempt.ending
    outcome: str = ending.status if ending else ""
    if job.kind == "gate" and job.option in study.gates:
        outcome = "passed" if study.gates[job.option].passed else "FAILED the gate"
    elif job.kind == "base" and study.base:
        outcome = f"held-out success {study.base.evaluation.success(study.plan.config.study.metric):.3f}"
    elif job.kind == "run" and outcome == "completed":
        result = study.result_of(job)
        outcome = f"completed {counted(result.steps, 'step')}, {success_words(result)}"
    return f"{job.name}: {outcome} in {attempt.device_seconds:.0f} s"


def _progress_lines(study: Study) -> list[str]:
    running = [attempt for attempt in study.open_attempts if attempt.last_charge]
    lines = [_running_line(study, attempt) for attempt in running[:_SHOWN_JOBS]]
    planned = sum(not study.reason_to_skip(job) for job in study.plan.jobs_of("run"))
    done = sum(
        1 for job in study.plan.jobs_of("run") if (ending := study.last_ending(job)) and ending.status != "interrupted"
    )
    queued = len(study.open_attempts) - len(running)
    return [
        *lines,
        f"{done} of {planned} runs done, {f'{queued} jobs queued, ' if queued else ''}{_budget_left(study)}",
    ]


def _running_line(study: Study, attempt: Attempt) -> str:
    job = study.plan.jobs[attempt.reservation.job]
    steps = read_lines(study.job_folder(job) / STEPS)
    latest = f", step {steps[-1]['step']}, reward {steps[-1]['reward']:.2f}" if steps else ""
    return f"{job.name}: running for {attempt.device_seconds / attempt.reservation.devices:.0f} s{latest}"


def _budget_left(study: Study) -> str:
    hours = study.plan.budget_hours
    return f"budget left {max(0.0, hours - study.spent_hours):.3f} of {hours:.4g} h"
