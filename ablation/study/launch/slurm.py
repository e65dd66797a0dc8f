"""Drives a study on Slurm: job arrays from the frozen plan, and after each wave a small job that submits the next.

Nothing here waits, so whoever submitted can log out. A wave goes in as many parts as the cluster's limits call for.
"""

import os
import shlex
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from ablation.errors import UsageError
from ablation.storage.files import write_text
from ablation.study.launch.schedule import (
    advance,
    amounts_of,
    close,
    close_unstarted,
    due_jobs,
    is_alive,
    reserve_jobs,
    still_due,
)
from ablation.study.launch.slurm_cluster import call, limit_refusal, most_accepted, will_pass
from ablation.study.launch.slurm_options import job_options, launching_plan, step_options
from ablation.study.record.ledger import Attempt, Ending
from ablation.study.record.plan import Job, Plan
from ablation.study.record.processes import python_command
from ablation.study.record.study import Study

_FOLDER = "slurm"
_STEP_MODULE = "ablation.cli.step"  # it writes the report too, which lies above this layer
_REFUSAL = "refusal.txt"
_RETRY_SECONDS = 120


class QueueFull(UsageError):
    """The study has work left, and Slurm takes no job now that would see to it."""


def move_on(study: Study, *, is_step: bool = False) -> bool:
    """Submit as much of what is due as Slurm takes, and a step job to follow it. Returns whether work is left.

    A step job can requeue itself in place of a successor, so it may use the queue's last place for work.
    """
    note = study.folder / _FOLDER / _REFUSAL
    try:
        study, due = advance(study.reread(), queue())
        has_work = _submit_with_step(study, due, is_step)
    except UsageError as error:
        write_text(note, f"{error}\n")
        raise QueueFull(str(error)) if will_pass(error) else error from None
    note.unlink(missing_ok=True)
    # Read in this order, a job that another process is submitting shows in one of the two.
    return bool(has_work or _is_being_submitted(study.reread()) or own_queue(study))


def last_refusal(study: Study) -> str | None:
    """What Slurm said against the study's latest submission, if it refused that."""
    with suppress(FileNotFoundError):
        return (study.folder / _FOLDER / _REFUSAL).read_text(encoding="utf-8").strip()
    return None


def withdraw_waiting(study: Study) -> None:
    """Take its jobs that have not started out of the queue."""
    if jobs := own_queue(study):
        call("scancel", "--quiet", "--state=PENDING", *jobs)


def has_step(studies: Iterable[Study], states: str | None = None) -> bool:
    return any("step" in own_queue(study, states).values() for study in studies)


def follow(study: Study, settings: Sequence[Study] = ()) -> Iterator[Study]:
    """Yield pictures of the study until none of its jobs is in the queue, or waits behind other `settings`."""
    started = time.monotonic()
    while True:
        study = study.reread()
        with suppress(UsageError):  # a controller that does not answer for a while is no reason to leave
            is_waiting = last_refusal(study) and has_step(settings)
            if not (is_waiting or _is_being_submitted(study) or own_queue(study)):
                return
        yield study
        time.sleep(min(30.0, 1 + (time.monotonic() - started) / 60))


def queue(states: str | None = None) -> set[str]:
    """The user's jobs, an array's as ARRAY_INDEX. It asks `squeue`, so it needs no accounting database."""
    only = [f"--states={states}"] if states else []
    return set(call("squeue", "--me", "--all", "--noheader", "--array", "--format=%i", *only).split())


def own_queue(study: Study, states: str | None = None) -> dict[str, str]:
    """This study's jobs in the queue, but for the one that asks: "array" or "step", by id."""
    queued = queue(states) - {_own_id()}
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
    for attempt in reserve_jobs(study, still_due(study, [job])):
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


def _submit_with_step(study: Study, due: list[Job], is_step: bool) -> bool:
    """Returns whether any work is queued, or waits for room."""
    plan, submitted = launching_plan(study), 0
    # The jobs of an array are of one wave, and hold the same number of devices.
    for _, alike in groupby(sorted(due, key=plan.devices), lambda job: (job.wave, plan.devices(job))):
        submitted += _submit_jobs(study, plan, list(alike), may_fill=is_step)
    queued, is_left = own_queue(study), bool(due and due_jobs(study.reread()))
    work = sorted({job.partition("_")[0] for job, kind in queued.items() if kind == "array"})
    # Jobs that have already ended, as when they fail at once, still need a step to see to them.
    if submitted or ((work or is_left) and "step" not in queued.values()):
        after = [f"--dependency=afterany:{':'.join(work)}"] if work else []
        if not (work or submitted):  # it would start at once, and find no more room
            after = [f"--begin=now+{_RETRY_SECONDS}"]
        command = shlex.join(python_command(_STEP_MODULE, study.folder))
        _submit(study, plan, "step", [*step_options(plan), *after], [f"exec {command}"])
    return bool(submitted or work or is_left)


def _submit_jobs(study: Study, plan: Plan, jobs: list[Job], may_fill: bool) -> int:
    """Returns how many went in. Budget is reserved only for those that Slurm will take."""
    study = study.reread()
    if not (jobs := still_due(study, jobs)):
        return 0
    devices, submitted, count = plan.devices(jobs[0]), 0, len(jobs)
    longest = max(amounts["limit"] for amounts in amounts_of(study, jobs)) / devices
    options = job_options(plan, devices, longest, jobs)
    while jobs:
        # This array has one job more, which leaves a place for the step job.
        count = most_accepted(min(count, len(jobs)), lambda tried: [*options, f"--array=0-{tried}"])
        if not count and (error := limit_refusal(options)) and not will_pass(error):
            raise error
        if not (count := count or int(may_fill and not error and not own_queue(study))):
            break
        study = study.reread()
        attempts = reserve_jobs(study, still_due(study, jobs[:count]))
        try:
            _submit_array(study, plan, attempts, options)
        except UsageError as refused:
            close_unstarted(study, attempts, str(refused), needs_user=not will_pass(refused))
            if not will_pass(refused):
                raise
            break
        jobs, submitted = jobs[count:], submitted + len(attempts)
    return submitted


def _submit_array(study: Study, plan: Plan, attempts: list[Attempt], options: list[str]) -> None:
    if not attempts:
        return
    indices = f"--array=0-{len(attempts) - 1}%{(plan.slurm or {})['array_parallelism']}"
    lines = [
        f"attempts=({shlex.join(attempt.folder.name for attempt in attempts)})",
        f"exec {shlex.join(python_command('ablation.study.launch.supervisor', study.folder))} "
        '"${attempts[$SLURM_ARRAY_TASK_ID]}"',
    ]
    array = _submit(study, plan, "array", [*options, indices], lines)
    for index, attempt in enumerate(attempts):
        attempt.note_queued(f"{array}_{index}")


def _submit(study: Study, plan: Plan, kind: str, options: list[str], lines: list[str]) -> str:
    folder = study.folder / _FOLDER
    script = folder / f"{kind}-{uuid.uuid4().hex[:8]}.sh"
    output = f"--output={str(folder).replace('%', '%%')}/{'%A_%a' if kind == 'array' else '%j'}.log"
    setup = (plan.slurm or {})["setup"] or []
    write_text(script, "\n".join(["#!/bin/bash", *setup, *lines, ""]))
    fixed = ["--parsable", f"--chdir={study.folder}", output, "--open-mode=append"]
    job = call("sbatch", *fixed, *options, str(script)).strip().partition(";")[0]
    write_text(folder / "submitted" / f"{job}.{kind}", shlex.join(["sbatch", *options, script.name]) + "\n")
    return job
