"""Cancels a study, drops an arm of it, and clears it to be resumed."""

import time
from collections.abc import Sequence

from ablation.storage.files import write_json
from ablation.study.launch import local, slurm
from ablation.study.launch.schedule import advance
from ablation.study.record.plan import append_all
from ablation.study.record.results import RESULT
from ablation.study.record.study import CONTROL, Control, Study
from ablation.study.record.waves import Addition, Arm

_CHECKPOINT_WAIT_SECONDS = 60.0


def mark_cancelled(study: Study) -> None:
    """From here on no job of it starts."""
    write_json(study.folder / CONTROL, Control(cancelled=True, forgiven=study.control.forgiven))


def cancel(study: Study) -> Study:
    """Running jobs get time to checkpoint; queued ones go at once."""
    mark_cancelled(study)
    if study.plan.slurm is not None:
        running = {attempt.slurm_job for attempt in study.open_attempts if attempt.last_charge}
        slurm.cancel([job for job in slurm.own_queue(study) if job not in running])
    deadline = time.monotonic() + _CHECKPOINT_WAIT_SECONDS
    for _ in local.stop(study):
        if time.monotonic() > deadline:
            break
    if study.plan.slurm is not None:
        slurm.cancel(list(slurm.own_queue(study)))
    return reconcile(study)


def drop(studies: Sequence[Study], arm: Arm, command: str) -> None:
    """End an arm in all of `studies`. If it was dropped before, this only stops what still runs of it."""
    addition = Addition(dropped=(arm.key,), command=command)
    # A running study may append at the same moment.
    while remaining := [study for study in map(Study.reread, studies) if arm.key not in study.plan.dropped]:
        append_all((study.plan, study.folder, addition) for study in remaining)
    for study in map(Study.reread, studies):
        jobs = ((attempt, study.plan.jobs[attempt.reservation.job]) for attempt in study.open_attempts)
        unwanted = [attempt for attempt, job in jobs if job.kind == "run" and study.reason_to_skip(job)]
        for attempt in unwanted:
            attempt.stop_file.touch()
        slurm.cancel([attempt.slurm_job for attempt in unwanted if attempt.slurm_job and not attempt.last_charge])


def reconcile(study: Study) -> Study:
    """A new picture, in which the attempts that died unseen are closed."""
    return advance(study.reread(), None if study.plan.slurm is None else slurm.queue())[0]


def reopen(study: Study, *, retry_failed: bool) -> Study:
    """Let interrupted jobs start again, and failed ones if asked. Their earlier attempts stay in the ledger."""
    study = reconcile(study)
    forgiven = dict(study.control.forgiven)
    for job in study.plan.jobs.values():
        ending = study.last_ending(job)
        damaged = study.damaged_files(job) if ending and ending.status != "completed" else []
        # Once the winner is fixed, a check that could have changed it stays failed. A damaged one had finished.
        retry = retry_failed and (job.kind == "run" or job.arm.added or damaged or not study.settlement)
        if ending and (ending.status == "interrupted" or (ending.status == "failed" and retry)):
            forgiven[job.name] = len(study.attempts_of(job))
            if job.kind == "run" and damaged and not study.kept_seconds(job):
                # It starts afresh, and its old result must not come to stand beside a new evaluation.
                for path in study.job_folder(job) / RESULT, *damaged:
                    path.unlink(missing_ok=True)
    write_json(study.folder / CONTROL, Control(forgiven=forgiven))
    return study.reread()
