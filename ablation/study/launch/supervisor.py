"""Runs one attempt: starts its worker, charges the ledger while it lives, ends it if it hangs, and records the end.

It is a process of its own, without torch, so that nothing a worker does can stop the charging.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from ablation.records import STEPS
from ablation.study.budget.settlement import OVERDRAFT
from ablation.study.launch import slurm
from ablation.study.launch.forking import DOOR, ForkedWorker
from ablation.study.launch.schedule import close
from ablation.study.launch.worker_command import worker_command, worker_environment
from ablation.study.record.ledger import LEDGER, Attempt, Charge, Ending, read_attempt
from ablation.study.record.plan import read_plan
from ablation.study.record.processes import (
    STARTED_AT,
    STARTED_AT_MONOTONIC,
    STOP_SIGNALS,
    Process,
    kill_descendants,
    own_age,
)
from ablation.study.record.results import read_whole
from ablation.study.record.study import DROPPED, Study

_POLL_SECONDS = 0.2
_STOP_GRACE_SECONDS = 600.0  # to finish a step and write a checkpoint
_SERVER_PATIENCE_SECONDS = 300.0
_STOPPED = Ending(status="interrupted", cause="It was asked to stop.")


class Supervisor:
    def __init__(self, study: Study, attempt: Attempt, clock: Callable[[], float] = time.monotonic) -> None:
        self._study, self._attempt, self._clock = study, attempt, clock
        self._job = study.plan.jobs[attempt.reservation.job]
        self._process = Process.current()
        self._started = clock() - own_age()
        self._charged_at = 0.0
        self._excused = 0.0  # seconds of waiting for the fork server, which are not part of a run's allowance
        self._stop_asked_at: float | None = None
        self._next_budget_check = attempt.reservation.reserved
        self._steps_written, self._stepped_at = 0, 0.0
        self.signals: list[int] = []

    def run(self) -> Ending:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: self.signals.append(number))
        try:
            self._charge()
            ending = self._run_forked_worker() or self._run_worker()
            self._charge()
        except OSError as error:
            ending = Ending(status="interrupted", cause=f"The study's folder cannot be used: {error}", needs_user=True)
        close(self._study, self._attempt, ending)
        return self._study.reread_job(self._job).true_ending(self._job, ending)

    def _run_forked_worker(self) -> Ending | None:
        """None if there is no fork server, or it gives no worker."""
        if (door := os.environ.pop(DOOR, None)) is None:
            return None
        with closing(ForkedWorker(int(door))) as worker:
            asked_at = self._age()
            verdict = self._watch(lambda seconds: worker.has_answer(seconds) or self._has_waited_enough())
            if verdict or self._stop_asked_at is not None:
                return verdict or _STOPPED
            self._excuse(self._age() - asked_at)
            if not worker.process:
                return None
            try:
                worker.begin(self._study, self._attempt, self._worker_environment())
                verdict = self._watch(worker.has_exited)
            finally:
                if worker.process.is_alive():
                    kill_descendants(worker.process.pid)
                _kill_group(worker.process.pid)
                while not worker.has_exited(_POLL_SECONDS):
                    self._charge()
        return verdict or self._explain_exit(worker.returncode or 0)

    def _has_waited_enough(self) -> bool:
        return self._stop_asked_at is not None or self._age() > _SERVER_PATIENCE_SECONDS

    def _excuse(self, waited: float) -> None:
        """The server's start serves the whole study, so the run that happened to wait for it trains as long as any."""
        if self._job.kind == "run" and waited > _POLL_SECONDS:
            study = self._study.reread()
            self._excused = min(waited, max(0.0, study.uncommitted) / (len(study.open_attempts) or 1))
            self._stepped_at += self._excused

    def _run_worker(self) -> Ending:
        working_dir = Path(self._study.plan.working_dir)
        with self._attempt.log.open("ab") as log:
            # The worker exits when its input closes, so it never outlives the charging.
            worker = subprocess.Popen(
                self._worker_command(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._worker_environment(),
                cwd=working_dir if working_dir.is_dir() else None,
                process_group=0,
            )
        try:
            verdict = self._watch(partial(_has_exited, worker))
        finally:
            kill_descendants()
            _kill_group(worker.pid)
            worker.wait()
        return verdict or self._explain_exit(worker.returncode)

    def _watch(self, is_over: Callable[[float], bool]) -> Ending | None:
        """Returns None once `is_over`, which may wait for so many seconds, or else the reason to end the attempt."""
        while not is_over(_POLL_SECONDS):
            # A kill goes uncharged from the last line on: keep that under 0.5% of the attempt, or one poll.
            if self._age() - self._charged_at >= min(15.0, self._age() / 200):
                self._charge()
                self._charged_at = self._age()
            if ending := self._check_stop() or self._check_overrun() or self._check_stall():
                return ending
        return None

    def _check_stop(self) -> Ending | None:
        if self._study.has_moved:
            return Ending(status="interrupted", cause="The study's folder was moved.")
        if self._attempt.has_ended():
            return Ending(status="interrupted", cause="Another process took it for dead.")
        if self._stop_asked_at is None and (self.signals or self._attempt.stop_file.exists()):
            self._attempt.stop_file.touch()
            self._stop_asked_at = self._age()
        if self._stop_asked_at is not None and self._age() - self._stop_asked_at > _STOP_GRACE_SECONDS:
            return Ending(status="interrupted", cause="It did not stop when asked, and was killed.")
        return None

    def _check_overrun(self) -> Ending | None:
        reservation, spent = self._attempt.reservation, self._device_seconds()
        if spent >= reservation.limit + self._excused:
            return _watchdog(f"it had used {spent:.0f} device-seconds, of {reservation.reserved:.0f} reserved")
        if spent >= self._next_budget_check:
            study = self._study.reread()
            headroom = study.uncommitted + OVERDRAFT * study.plan.budget_seconds
            if headroom <= 0:
                return _watchdog("it was past its reservation, and the budget had run out")
            self._next_budget_check = spent + headroom / (2 * len(study.open_attempts) or 1)
        return None

    def _check_stall(self) -> Ending | None:
        settlement, devices = self._study.settlement, self._attempt.reservation.devices
        evaluation = settlement.evaluation_reserve / devices if settlement else self._study.plan.estimate.evaluation
        patience = max(self._study.plan.config.budget.watchdog_seconds, 5 * evaluation)
        steps = self._study.job_folder(self._job) / STEPS
        # Only a change counts, since the file system's clock may be set, and may not be this node's.
        if steps.exists() and (written := steps.stat().st_mtime_ns) != self._steps_written:
            self._steps_written, self._stepped_at = written, self._age()
        if self._job.kind != "run" or self._age() - self._stepped_at <= patience:
            return None
        return _watchdog(f"it finished no step for {patience:.0f} s (budget.watchdog_seconds)")

    def _explain_exit(self, code: int) -> Ending:
        tail = "\n".join(self._attempt.log.read_text(errors="replace").splitlines()[-40:])
        # torchrun names a killed rank. The others then fail with errors of their own, which are not the cause.
        rank_killed = "Signal 9 (SIGKILL)" in tail.partition("Root Cause")[2]
        if not rank_killed and (account := read_whole(Ending, self._attempt.worker_ending)):
            return account
        if code == 0:
            return Ending(status="completed", traceback=tail)  # which is kept only if it stored no result
        if code == os.EX_IOERR:
            return Ending(status="interrupted", cause="It could not write. Is the disk full?", needs_user=True)
        if self._stop_asked_at is not None or self.signals or -code in STOP_SIGNALS:
            return _STOPPED
        if code == -signal.SIGKILL or rank_killed:
            return Ending(status="interrupted", cause="It was killed (SIGKILL), by someone or for lack of memory.")
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return Ending(status="failed", cause=f"Its process {how}.", traceback=tail)

    def _worker_command(self) -> list[str]:
        return worker_command(self._study, self._attempt)

    def _worker_environment(self) -> dict[str, str]:
        started = {STARTED_AT: repr(time.time() - self._age() + self._excused)}
        if self._study.plan.config.runtime.nodes == 1:
            started[STARTED_AT_MONOTONIC] = repr(self._started + self._excused)
        return worker_environment(self._study.plan, self._attempt.reservation.gpus) | started

    def _charge(self) -> None:
        self._attempt.charge(Charge(at=time.time(), device_seconds=self._device_seconds(), process=self._process))

    def _age(self) -> float:
        return self._clock() - self._started

    def _device_seconds(self) -> float:
        return self._age() * self._attempt.reservation.devices


def _has_exited(worker: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        worker.wait(seconds)
    return worker.returncode is not None


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _watchdog(why: str) -> Ending:
    return Ending(status="failed", cause=f"The watchdog ended it: {why}.")


def main(folder: Path, name: str) -> int:
    study, attempt = Study(folder, read_plan(folder), []), read_attempt(folder / LEDGER / name)
    if attempt and (attempt.last_charge or attempt.ending):
        attempt = slurm.attempt_after_requeue(study.reread(), attempt)
    if attempt is None:
        return 0
    is_dropped = (job := study.plan.jobs[attempt.reservation.job]).kind == "run" and job.arm.key in study.plan.dropped
    if study.control.cancelled or is_dropped:
        close(study, attempt, Ending(status="interrupted", cause=DROPPED if is_dropped else "The study was cancelled."))
        return 0
    supervisor = Supervisor(study, attempt)
    ending = supervisor.run()
    if ending.status == "interrupted" and signal.SIGUSR2 in supervisor.signals and study.plan.slurm is not None:
        slurm.requeue_self()
    return 0 if ending.status == "completed" else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
