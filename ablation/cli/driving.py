"""Sees a study through to its report, on this machine or on Slurm, and says how it ended."""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ablation.analysis.decisions import due_addition
from ablation.cli.progress import watch
from ablation.cli.report import show_report
from ablation.cli.views import say, show_problems, show_single_result, under_headings
from ablation.errors import UsageError
from ablation.study.launch import local, slurm
from ablation.study.launch.control import reconcile
from ablation.study.launch.forking import fork_server
from ablation.study.launch.reserving import BUDGET_SPENT
from ablation.study.record.code import changed_code
from ablation.study.record.plan import append, with_additions
from ablation.study.record.processes import STOP_SIGNALS
from ablation.study.record.study import Study
from ablation.study.store import home_of

if TYPE_CHECKING:
    from ablation.report.build import Report

Drive = Callable[[Study], Iterator[Study]]

_INTERRUPTED = 130


def finish(study: Study, drive: Drive = local.drive, *, wait: bool | None = None) -> int:
    """Returns the exit status. `wait` takes the place of `study.wait`."""
    say(f"{'Run' if study.plan.single else 'Study'} folder: {study.folder}")
    ended = run_to_the_end({"": study}, study.folder, drive, wait)
    return conclude(study.reread()) if ended else 0


def run_to_the_end(studies: Mapping[str, Study], home: Path, drive: Drive, wait: bool | None) -> bool:
    """`studies` are the settings in the folder `home`. Returns False if they were left to run on Slurm."""
    plan = next(iter(studies.values())).plan
    if plan.slurm is not None:
        return _run_on_slurm(studies, home, plan.config.study.wait if wait is None else wait)
    try:
        with signals_as_interrupts():
            for study in under_headings(studies):
                watch(_through_every_wave(study, drive))
    except KeyboardInterrupt:
        say("Stopping: running jobs checkpoint at the end of their step. Ctrl-C again leaves them to it.")
        for study in studies.values():
            watch(local.stop(study))
            reconcile(study)
        say(f"Stopped. Go on with: {_command_for('resume', home)}")
        raise SystemExit(_INTERRUPTED) from None
    return True


def conclude(study: Study) -> int:
    """Write the report of a study that has nothing left to launch. The status is 1 if a run is lost."""
    if (changed := changed_code(study.folder, study.plan.arms)) and study.waiting_runs:
        if not study.plan.single:
            _write_report(study)
        raise UsageError(changed)
    if study.plan.single:
        ending = study.last_ending(study.plan.jobs["run"])
        if ending and ending.status == "failed" and ending.needs_user:
            raise UsageError(str(ending.cause))
        show_single_result(study)
    else:
        tell_report([study], _write_report(study))
    return account_for_runs([study], study.folder)


def account_for_runs(studies: Sequence[Study], home: Path) -> int:
    """Says what became of the runs that have no result, and returns the exit status."""
    lost = [run.result for study in studies for run in study.runs if run.result.status in ("failed", "interrupted")]
    unpaid = sum(result.cause == BUDGET_SPENT for result in lost)
    retry = any(result.status == "failed" and not (result.diverged or result.cause == BUDGET_SPENT) for result in lost)
    if retry or any(result.status == "interrupted" for result in lost):
        say(f"Not every run finished. Go on with: {_command_for('resume', home)}{' --retry-failed' if retry else ''}")
        return 1
    if unpaid:
        say(f"The budget ran out before {unpaid} run(s) could finish, so trying again would not help.")
    return int(bool(unpaid or (studies[0].plan.single and lost)))


def move_on_slurm(study: Study, *, is_step: bool = False) -> bool:
    """Submit what is due, deciding on the next wave if need be. Returns whether any job is still to run."""
    while not slurm.move_on(study := study.reread(), is_step=is_step):
        if not _grow(study):
            return False
    return True


def _through_every_wave(study: Study, drive: Drive) -> Iterator[Study]:
    with fork_server(study):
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
    from ablation.report.joint import write_joint_report

    report = write_report(study.folder)
    if (home := home_of(study)) != study.folder:
        write_joint_report(home)
    return report


def tell_report(studies: Sequence[Study], report: "Report") -> None:
    """Raises UsageError if none of them could train."""
    if all(study.refusal for study in studies):
        refusals = "\n".join(dict.fromkeys(str(study.refusal) for study in studies))
        raise UsageError(f"{refusals}\nNothing was trained. What did run is in {report.html}")
    for study in studies:
        show_problems(study)
    show_report(report)


def _run_on_slurm(studies: Mapping[str, Study], home: Path, wait: bool) -> bool:
    if _submit(studies, home):
        say("Submitted. The study goes on to its report without this terminal.")
        if not wait:
            say(f"Follow it with: {_command_for('status', home)}")
            return False
        try:
            with signals_as_interrupts():
                for study in under_headings(studies):
                    watch(slurm.follow(study, list(studies.values())))
        except KeyboardInterrupt:
            jobs = sorted(job for study in studies.values() for job in slurm.own_queue(study))
            say(f"Still queued or running on Slurm: {', '.join(jobs) or 'nothing'}.")
            say(f"Follow it with: {_command_for('status', home)}\nStop it with: {_command_for('cancel', home)}")
            raise SystemExit(_INTERRUPTED) from None
    for study in studies.values():
        reconcile(study)
    if refusal := next(filter(None, map(slurm.last_refusal, studies.values())), None):
        raise _refused(refusal, home)
    return True


def _submit(studies: Mapping[str, Study], home: Path) -> bool:
    """Returns whether work is left. A setting that finds the queue full is seen to by the step jobs of the others."""
    has_work, full = False, None
    for study in studies.values():
        try:
            has_work |= move_on_slurm(study)
        except slurm.QueueFull as error:
            has_work, full = True, error
        except UsageError as error:
            raise _refused(str(error), home) from error
    if full and not slurm.has_step(studies.values()):
        raise _refused(str(full), home)
    return has_work


def _refused(refusal: str, home: Path) -> UsageError:
    return UsageError(
        f"{refusal}\nNo finished work is lost. Go on with `{_command_for('resume', home)}`, which also takes other "
        "keys for the launcher, such as hydra.launcher.qos=NAME."
    )


def _command_for(name: str, folder: Path) -> str:
    return shlex.join(["ablate", name, str(folder)])


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    # A hang-up keeps its handler if that is "ignore", as under nohup.
    hang_up = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
    before = {number: signal.signal(number, signal.default_int_handler) for number in (*STOP_SIGNALS, *hang_up)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
