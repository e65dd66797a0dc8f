"""The study's loop: launch what is due, analyse, append to the plan, repeat, and then report.

It is the same for a single run, a study and a sweep. All its state is in the folder, so it can start at any point.
"""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ablation.analysis.decisions import due_addition
from ablation.errors import UsageError
from ablation.study.launch import local, slurm
from ablation.study.launch.control import reconcile
from ablation.study.launch.forking import fork_server
from ablation.study.launch.schedule import BUDGET_SPENT
from ablation.study.record.code import changed_code
from ablation.study.record.plan import append, with_additions
from ablation.study.record.processes import STOP_SIGNALS
from ablation.study.record.study import Study
from ablation.study.store import Sweep, home_of

if TYPE_CHECKING:
    from ablation.report.build import Report

Drive = Callable[[Study], Iterator[Study]]  # launches what is due, and yields pictures until nothing is

_INTERRUPTED = 130


class Display(Protocol):
    """Where the runner shows what happens."""

    def say(self, text: str) -> None: ...

    def watch(self, pictures: Iterator[Study], setting: str = "") -> None:
        """It must take them all, since that is what moves the study on."""

    def show_report(self, sweep: Sweep, report: "Report") -> None: ...

    def show_single_result(self, study: Study) -> None: ...


def finish(sweep: Sweep, display: Display, drive: Drive = local.drive, *, wait: bool | None = None) -> int:
    """Sees every setting through to the report, and returns the exit status. `wait` takes the place of `study.wait`."""
    plan = sweep.first.plan
    display.say(f"{plan.noun.capitalize()} folder: {sweep.folder}")
    if plan.slurm is None:
        _run_here(sweep, display, drive)
    elif not _run_on_slurm(sweep, display, plan.config.study.wait if wait is None else wait):
        return 0
    return conclude(sweep.reread(), display)


def _through_every_wave(study: Study, drive: Drive) -> Iterator[Study]:
    """The loop on this machine."""
    with fork_server(study):
        while True:
            yield from drive(study := study.reread())
            if not _grow(study):
                return


def move_on_slurm(study: Study, *, is_step: bool = False) -> bool:
    """The loop on Slurm, where a step job after each wave goes on with it. Returns whether any job is still to run."""
    while not slurm.move_on(study := study.reread(), is_step=is_step):
        if not _grow(study):
            return False
    return True


def _grow(study: Study) -> bool:
    """Append the decision that is due. Returns whether the plan has grown since `study`, by any process."""
    latest = study.reread()
    if addition := due_addition(latest):
        append(latest.plan, latest.folder, addition)
    return with_additions(latest.plan, latest.folder) is not study.plan


def conclude(sweep: Sweep, display: Display) -> int:
    """Reports on a sweep that has nothing left to launch. A setting that cannot train does not stop the others."""
    first, studies = sweep.first, sweep.studies.values()
    report = write_reports(sweep) if first.plan.compares else None
    for study in studies:
        if (changed := changed_code(study.folder, study.plan.arms)) and study.waiting_runs:
            raise UsageError(changed)
    if not report:
        ending = first.last_ending(first.plan.base_job)
        if ending and ending.status == "failed" and ending.needs_user:
            raise UsageError(str(ending.cause))
        display.show_single_result(first)
    elif all(study.refusal for study in studies):
        refusals = "\n".join(dict.fromkeys(str(study.refusal) for study in studies))
        raise UsageError(f"{refusals}\nNothing was trained. What did run is in {report.html}")
    else:
        display.show_report(sweep, report)
    return _account_for_runs(sweep, display) or int(any(study.refusal for study in studies))


def write_reports(sweep: Sweep) -> "Report":
    from ablation.report.build import write_joint_report, write_report  # pandas and matplotlib are slow to load

    report = write_report(sweep.folder)
    if not sweep.has_settings and (home := home_of(sweep.first)) != sweep.folder:  # one setting, taken by itself
        write_joint_report(home)
    return report


def _account_for_runs(sweep: Sweep, display: Display) -> int:
    """Says what became of the runs that have no result, and returns the exit status."""
    results = (
        run.result for study in sweep.studies.values() for run in study.runs if not study.reason_to_skip(run.job)
    )
    lost = [result for result in results if result.status in ("failed", "interrupted")]
    unpaid = sum(result.cause == BUDGET_SPENT for result in lost)
    retry = any(result.status == "failed" and not (result.diverged or result.cause == BUDGET_SPENT) for result in lost)
    if retry or any(result.status == "interrupted" for result in lost):
        flag = " --retry-failed" if retry else ""
        display.say(f"Not every run finished. Go on with: {_command_for('resume', sweep.folder)}{flag}")
        return 1
    if unpaid:
        display.say(f"The budget ran out before {unpaid} run(s) could finish, so trying again would not help.")
    # In a comparison, a run that diverged is a finding.
    return int(bool(unpaid or (lost and not sweep.first.plan.compares)))


def _run_here(sweep: Sweep, display: Display, drive: Drive) -> None:
    try:
        with signals_as_interrupts():
            for setting, study in sweep.studies.items():
                display.watch(_through_every_wave(study, drive), setting)
    except KeyboardInterrupt:
        display.say("Stopping: running jobs checkpoint at the end of their step. Ctrl-C again leaves them to it.")
        for study in sweep.studies.values():
            display.watch(local.stop(study))
            reconcile(study)
        display.say(f"Stopped. Go on with: {_command_for('resume', sweep.folder)}")
        raise SystemExit(_INTERRUPTED) from None


def _run_on_slurm(sweep: Sweep, display: Display, wait: bool) -> bool:
    """Returns False if the jobs were left to run."""
    studies, following = list(sweep.studies.values()), f"Follow it with: {_command_for('status', sweep.folder)}"
    if _submit(sweep):
        display.say("Submitted. The study goes on to its report without this terminal.")
        if not wait:
            display.say(following)
            return False
        try:
            with signals_as_interrupts():
                for setting, study in sweep.studies.items():
                    display.watch(slurm.follow(study, studies), setting)
        except KeyboardInterrupt:
            jobs = sorted(job for study in studies for job in slurm.own_queue(study))
            display.say(f"Still queued or running on Slurm: {', '.join(jobs) or 'nothing'}.")
            display.say(f"{following}\nStop it with: {_command_for('cancel', sweep.folder)}")
            raise SystemExit(_INTERRUPTED) from None
    for study in studies:
        reconcile(study)
    if refusal := next(filter(None, map(slurm.last_refusal, studies)), None):
        raise _refused(refusal, sweep.folder)
    return True


def _submit(sweep: Sweep) -> bool:
    """Returns whether work is left. A setting that finds the queue full is seen to by the step jobs of the others."""
    has_work, full = False, None
    for study in sweep.studies.values():
        try:
            has_work |= move_on_slurm(study)
        except slurm.QueueFull as error:
            has_work, full = True, error
        except UsageError as error:
            raise _refused(str(error), sweep.folder) from error
    if full and not slurm.has_step(sweep.studies.values()):
        raise _refused(str(full), sweep.folder)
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
