"""Sees a study through to its report, on this machine or on Slurm, and says how it ended."""

import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ablation.analysis.decisions import due_addition
from ablation.cli.progress import watch
from ablation.cli.views import say, show_problems, show_single_result
from ablation.errors import UsageError
from ablation.study.launch import local, slurm
from ablation.study.launch.control import reconcile
from ablation.study.launch.reserving import BUDGET_SPENT
from ablation.study.record.code import changed_code
from ablation.study.record.plan import append, with_additions
from ablation.study.record.processes import STOP_SIGNALS
from ablation.study.record.study import Study

if TYPE_CHECKING:
    from ablation.report.build import Report

_INTERRUPTED = 130


def finish(study: Study, drive: Callable[[Study], Iterator[Study]] = local.drive, *, wait: bool | None = None) -> int:
    """Returns the exit status. `wait` takes the place of `study.wait`."""
    say(f"{'Run' if study.plan.single else 'Study'} folder: {study.folder}")
    if study.plan.slurm is not None:
        return _finish_on_slurm(study, study.plan.config.study.wait if wait is None else wait)
    try:
        with _signals_as_interrupts():
            watch(_through_every_wave(study, drive))
    except KeyboardInterrupt:
        say("Stopping: running jobs checkpoint at the end of their step. Ctrl-C again leaves them to it.")
        watch(local.stop(study))
        reconcile(study)
        say(f"Stopped. Go on with: {_command('resume', study)}")
        raise SystemExit(_INTERRUPTED) from None
    return conclude(study.reread())


def conclude(study: Study) -> int:
    """Write the report of a study that has nothing left to launch. The status is 1 if a run is lost."""
    if (changed := changed_code(study.folder)) and study.waiting_runs:
        if not study.plan.single:
            _write_report(study)
        raise UsageError(changed)
    if study.plan.single:
        ending = study.last_ending(study.plan.jobs["run"])
        if ending and ending.status == "failed" and ending.needs_user:
            raise UsageError(str(ending.cause))
        show_single_result(study)
    else:
        _report(study)
    lost = [run.result for run in study.runs if run.result.status in ("failed", "interrupted")]
    unpaid = sum(result.cause == BUDGET_SPENT for result in lost)
    retry = any(result.status == "failed" and not (result.diverged or result.cause == BUDGET_SPENT) for result in lost)
    if retry or any(result.status == "interrupted" for result in lost):
        say(f"Not every run finished. Go on with: {_command('resume', study)}{' --retry-failed' if retry else ''}")
        return 1
    if unpaid:
        say(f"The budget ran out before {unpaid} run(s) could finish, so trying again would not help.")
    return int(bool(unpaid or (study.plan.single and lost)))


def move_on_slurm(study: Study) -> bool:
    """Submit what is due, deciding on the next wave if need be. Returns whether any job is still to run."""
    while not slurm.move_on(study := study.reread()):
        if not _grow(study):
            return False
    return True


def _through_every_wave(study: Study, drive: Callable[[Study], Iterator[Study]]) -> Iterator[Study]:
    while True:
        yield from drive(study := study.reread())
        if not _grow(study):
            return


def _grow(study: Study) -> bool:
    """Append the decision that is due. Returns whether the plan has grown since `study`, by any process."""
    latest = study.reread()
    if addition := due_addition(latest):
        append(latest.plan, latest.folder, addition)
    return with_additions(latest.plan, latest.folder) is not study.plan


def _write_report(study: Study) -> "Report":
    from ablation.report.build import write_report  # pandas and matplotlib are slow to load

    return write_report(study.folder)


def _report(study: Study) -> None:
    report = _write_report(study)
    if study.refusal:
        raise UsageError(f"{study.refusal}\nNothing was trained. What did run is in {report.html}")
    show_problems(study)
    for sentence in (*report.sentences, *report.advice):
        say(sentence)
    say(f"Report: {report.html}")


def _finish_on_slurm(study: Study, wait: bool) -> int:
    if move_on_slurm(study):
        say("Submitted. The study goes on to its report without this terminal.")
        if not wait:
            say(f"Follow it with: {_command('status', study)}")
            return 0
        try:
            with _signals_as_interrupts():
                watch(slurm.follow(study))
        except KeyboardInterrupt:
            say(f"Still queued or running on Slurm: {', '.join(sorted(slurm.own_queue(study))) or 'nothing'}.")
            say(f"Follow it with: {_command('status', study)}\nStop it with: {_command('cancel', study)}")
            raise SystemExit(_INTERRUPTED) from None
    return conclude(reconcile(study))


def _command(name: str, study: Study) -> str:
    return shlex.join(["ablate", name, str(study.folder)])


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    # A hang-up keeps its handler if that is "ignore", as under nohup.
    hang_up = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
    before = {number: signal.signal(number, signal.default_int_handler) for number in (*STOP_SIGNALS, *hang_up)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
