"""Drives a study on this machine: as many jobs at once as the plan has workers."""

import os
import subprocess
import time
from collections.abc import Iterator

from ablation.host import machine
from ablation.study.launch.forking import DOOR, ForkServer, fork_server
from ablation.study.launch.schedule import advance, close, is_alive, reserve_jobs
from ablation.study.record.ledger import Attempt, Ending
from ablation.study.record.processes import python_command
from ablation.study.record.study import Study

_POLL_SECONDS = 0.1


def drive(study: Study) -> Iterator[Study]:
    """Yields pictures of the study until nothing is running or due. It adopts attempts that are still alive."""
    with fork_server(study) as server:
        yield from _drive(study, server)


def _drive(study: Study, server: ForkServer) -> Iterator[Study]:
    children: list[tuple[Attempt, subprocess.Popen[bytes]]] = []
    while True:
        study, due = advance(study.reread())
        yield study
        running = len(study.open_attempts)
        if due and running < _capacity(study):
            gpus = _free_gpus(study)[: study.plan.devices(due[0])]
            children += [(attempt, spawn(study, attempt, server)) for attempt in reserve_jobs(study, due[:1], gpus)]
            continue
        if not running:
            for _, child in children:
                child.wait()
            return
        while len(study.open_attempts) == running and all(map(is_alive, study.open_attempts)):
            time.sleep(_POLL_SECONDS)
            children = [(attempt, child) for attempt, child in children if not _has_exited(study, attempt, child)]
            study = study.reread_open()
            yield study


def stop(study: Study) -> Iterator[Study]:
    """Ask every running attempt for a checkpoint and an exit, and yield pictures until all are gone."""
    study = study.reread()
    for attempt in study.open_attempts:
        attempt.stop_file.touch()
    # One that was reserved and never launched looks alive for as long as its launcher is.
    patience = time.monotonic() + 5
    while any(is_alive(each) and (each.last_charge or time.monotonic() < patience) for each in study.open_attempts):
        time.sleep(_POLL_SECONDS)
        study = study.reread_open()
        yield study


def spawn(study: Study, attempt: Attempt, server: ForkServer | None = None) -> subprocess.Popen[bytes]:
    """In a session of its own, a job outlives a driver that is killed, and `resume` adopts it."""
    command = python_command("ablation.study.launch.supervisor", study.folder, attempt.folder.name)
    door = server.door(attempt) if server else None
    with attempt.log.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=None if door is None else os.environ | {DOOR: str(door)},
            pass_fds=() if door is None else (door,),
            start_new_session=True,
        )


def _has_exited(study: Study, attempt: Attempt, child: subprocess.Popen[bytes]) -> bool:
    if child.poll() is None:
        return False
    if not attempt.has_ended():
        close(study, attempt, Ending(status="interrupted", cause="Its supervisor was killed, or could not write."))
    return True


def _capacity(study: Study) -> int:
    if study.plan.device == "cpu":
        return study.plan.workers
    # A study may be resumed with fewer GPUs than it was planned on.
    return max(1, min(study.plan.workers, machine.gpu_count() // study.plan.config.runtime.devices))


def _free_gpus(study: Study) -> list[str]:
    taken = {gpu for attempt in study.open_attempts for gpu in attempt.reservation.gpus}
    return [gpu for gpu in machine.visible_gpus() if gpu not in taken] if study.plan.device == "cuda" else []
