"""Drives a study on Slurm: job arrays from the frozen plan, and after each wave a small job that submits the next.

Nothing here waits, so whoever submitted can log out.
"""

import os
import shlex
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from ablation.errors import UsageError
from ablation.files import write_text
from ablation.study.launch.reserving import reserve_jobs
from ablation.study.launch.schedule import advance, close, close_unstarted, due_jobs, is_alive
from ablation.study.launch.slurm_options import call, job_options, step_options
from ablation.study.record.ledger import Attempt, Ending
from ablation.study.record.processes import python_command
from ablation.study.record.study import Study

_FOLDER = "slurm"
_STEP_MODULE = "ablation.cli.step"  # it writes the report too, which lies above this layer
_MAX_ARRAY = 1000  # Slurm's default MaxArraySize


def move_on(study: Study) -> bool:
    """Submit what is due, and a step job to follow it. Returns whether any job is still to run."""
    study, due = advance(study.reread(), queue())
    attempts = reserve_jobs(study, due)
    try:
        # The checks are one array, and each wave's runs another.
        for _, wave in groupby(attempts, lambda attempt: study.plan.jobs[attempt.reservation.job].wave):
            same = list(wave)
            for start in range(0, len(same), _MAX_ARRAY):
                _submit_array(study, same[start : start + _MAX_ARRAY])
    except UsageError as error:
        close_unstarted(study, attempts, str(error))
        raise
    queued = own_queue(study)
    work = sorted({job.partition("_")[0] for job, kind in queued.items() if kind == "array"})
    # Jobs that have already ended, as when they fail at once, still need a step to see to them.
    if attempts or (work and "step" not in queued.values()):
        after = [f"--dependency=afterany:{':'.join(work)}"] if work else []
        command = shlex.join(python_command(_STEP_MODULE, study.folder))
        _submit(study, "step", [*step_options(study.plan), *after], [f"exec {command}"])
    # Read in this order, a job that another process is submitting shows in one of the two.
    return bool(attempts or work or _is_being_submitted(study.reread()) or own_queue(study))


def follow(study: Study) -> Iterator[Study]:
    """Yield pictures of the study until none of its jobs is in the queue."""
    started = time.monotonic()
    while True:
        study = study.reread()
        with suppress(UsageError):  # a controller that does not answer for a while is no reason to leave
            if not (_is_being_submitted(study) or own_queue(study)):
                return
        yield study
        time.sleep(min(30.0, 1 + (time.monotonic() - started) / 60))


def queue() -> set[str]:
    """The user's jobs, an array's as ARRAY_INDEX. It asks `squeue`, so it needs no accounting database."""
    return set(call("squeue", "--me", "--all", "--noheader", "--array", "--format=%i").split())


def own_queue(study: Study) -> dict[str, str]:
    """This study's jobs in the queue, but for the one that asks: "array" or "step", by id."""
    queued = queue() - {_own_id()}
    kinds = {path.stem: path.suffix[1:] for path in (study.folder / _FOLDER / "submitted").glob("[!.]*")}
    return {job: kinds[array] for job in queued if (array := job.partition("_")[0]) in kinds}


def cancel(jobs: Sequence[str]) -> None:
    if jobs:
        call("scancel", "--quiet", *jobs)


def requeue_self() -> None:
    call("scontrol", "requeue", _own_id())


def attempt_after_requeue(study: Study, first: Attempt) -> Attempt | None:
    """A requeued job starts again from the top, and is a new attempt. None if its work is no longer due."""
    job = study.plan.jobs[first.reservation.job]
    if study.plan.slurm is None or not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return None
    for attempt in study.attempts_of(job):
        if not attempt.ending and attempt.slurm_job == _own_id():
            close(study, attempt, Ending(status="interrupted", cause="Slurm requeued it."))
    study = study.reread()
    for attempt in reserve_jobs(study, [due for due in due_jobs(study) if due.name == job.name]):
        attempt.note_queued(_own_id())
        return attempt
    return None


def _is_being_submitted(study: Study) -> bool:
    """Whether another process, such as a second `resume`, is between reserving a job and its `sbatch`."""
    return any(not attempt.slurm_job and is_alive(attempt) for attempt in study.open_attempts)


def _own_id() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID", "")


def _submit_array(study: Study, attempts: list[Attempt]) -> None:
    launcher, devices = study.plan.slurm or {}, attempts[0].reservation.devices
    longest = max(attempt.reservation.limit for attempt in attempts) / devices
    indices = f"--array=0-{len(attempts) - 1}%{launcher['array_parallelism']}"
    lines = [
        f"attempts=({shlex.join(attempt.folder.name for attempt in attempts)})",
        f"exec {shlex.join(python_command('ablation.study.supervisor', study.folder))} "
        '"${attempts[$SLURM_ARRAY_TASK_ID]}"',
    ]
    array = _submit(study, "array", [*job_options(study.plan, devices, longest), indices], lines)
    for index, attempt in enumerate(attempts):
        attempt.note_queued(f"{array}_{index}")


def _submit(study: Study, kind: str, options: list[str], lines: list[str]) -> str:
    folder = study.folder / _FOLDER
    script = folder / f"{kind}-{uuid.uuid4().hex[:8]}.sh"
    output = f"--output={str(folder).replace('%', '%%')}/{'%A_%a' if kind == 'array' else '%j'}.log"
    setup = (study.plan.slurm or {})["setup"] or []
    write_text(script, "\n".join(["#!/bin/bash", *setup, *lines, ""]))
    fixed = ["--parsable", f"--chdir={study.folder}", output, "--open-mode=append"]
    job = call("sbatch", *fixed, *options, str(script)).strip().partition(";")[0]
    write_text(folder / "submitted" / f"{job}.{kind}", shlex.join(["sbatch", *options, script.name]) + "\n")
    return job
