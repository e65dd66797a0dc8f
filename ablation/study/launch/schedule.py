"""A study is a state machine over its stored files. This says what is due, and reserves its budget."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from ablation.records import CHECKPOINT
from ablation.storage.files import remove_partial, write_json
from ablation.storage.schema import to_plain
from ablation.study.budget.settlement import OVERDRAFT, RunTerms, check_amounts, settle
from ablation.study.record.code import changed_code
from ablation.study.record.ledger import Attempt, Ending, Reservation, read_attempt, reserve
from ablation.study.record.plan import Job
from ablation.study.record.processes import Process
from ablation.study.record.results import RESULT, SETTLEMENT
from ablation.study.record.reuse import Reuse, copy_check, copy_run
from ablation.study.record.runs import holds_trained_weights
from ablation.study.record.study import Study

_SILENCE_SECONDS = 120.0  # after which an attempt on another machine counts as dead
_SPAWN_SECONDS = 5.0  # for a supervisor to give its first sign of life, if its launcher has died

BUDGET_SPENT = "The budget ran out before it could start."


def advance(study: Study, slurm_queue: Collection[str] | None = None) -> tuple[Study, list[Job]]:
    """Close the attempts that died, settle the allowance, copy what need not run, and list the jobs to launch.

    `slurm_queue` holds the ids of Slurm's jobs, listed after `study` was read.
    """
    dead = [attempt for attempt in study.open_attempts if not is_alive(attempt, slurm_queue)]
    for attempt in dead:
        close(study, attempt, Ending(status="interrupted", cause="It was killed, or lost with its machine."))
    study = _with_copied_checks(study.reread() if dead else study)
    if study.base and not (study.settlement or study.refusal or study.open_attempts or _awaited_checks(study)):
        write_json(study.folder / SETTLEMENT, settle(study, study.base))
        study = study.reread()
    if study.settlement and not _is_halted(study) and (finished := Reuse.of(study).finished):
        for name, found in finished.items():
            copy_run(study, study.plan.jobs[name], found)
        study = study.reread()
    return study, due_jobs(study)


def _with_copied_checks(study: Study) -> Study:
    """The timing is due only after the gates, so this may take two turns."""
    while study.plan.reuse and study.base and not (study.settlement or _is_halted(study)):
        reuse, checks = Reuse.of(study), filter(study.is_untouched, _awaited_checks(study))
        if not (copies := [(job, found) for job in checks if (found := reuse.earlier_check(job))]):
            break
        for job, found in copies:
            copy_check(study, job, found)
        study = study.reread()
    return study


def _is_halted(study: Study) -> bool:
    return bool(study.control.cancelled or study.refusal or changed_code(study.folder, study.plan.arms))


def due_jobs(study: Study) -> list[Job]:
    if _is_halted(study):
        return []
    # A run without checks before it settles its own allowance.
    may_train = study.settlement or "base" not in study.plan.jobs
    ready = [job for job in study.waiting_runs if not study.plan.awaits_choice(job)] if may_train else []
    free = Reuse.of(study).free if ready else set()
    return [job for job in _awaited_checks(study) or ready if job.name not in free and _may_start(study, job)]


def still_due(study: Study, jobs: Iterable[Job]) -> list[Job]:
    """Of jobs that an earlier picture listed, those that no other process has claimed since."""
    due = {job.name for job in due_jobs(study)}
    return [job for job in jobs if job.name in due]


def amounts_of(study: Study, jobs: Sequence[Job]) -> list[dict[str, float]]:
    """What each job would be granted, if it were the next to launch."""
    terms = RunTerms(study, study.settlement) if study.settlement else None
    pool = study.uncommitted
    return [_amounts(study, terms, job, pool) for job in jobs]


def reserve_jobs(study: Study, jobs: Sequence[Job], gpus: Sequence[str] = ()) -> list[Attempt]:
    """Claim an attempt at each job. One that another process claimed first, or that cannot be paid, is left out."""
    pool = study.uncommitted
    terms = RunTerms(study, study.settlement) if study.settlement else None
    attempts = []
    for job in jobs:
        devices = study.plan.devices(job)
        amounts = _amounts(study, terms, job, pool)
        affordable = 0 < amounts["reserved"] <= pool + OVERDRAFT * study.plan.budget_seconds / 2
        # A start-up and an evaluation past the budget, which the report states, cost less than a whole run lost.
        affordable |= job.kind == "run" and holds_trained_weights(study.job_folder(job))
        reservation = Reservation(
            job=job.name,
            number=len(study.attempts_of(job)) + 1,
            devices=devices,
            gpus=tuple(gpus),
            launcher=Process.current(),
            at=time.time(),
            **amounts,
        )
        attempt = reserve(study.folder, reservation)
        if attempt and affordable:
            attempts.append(attempt)
        elif attempt:
            close(study, attempt, Ending(status="failed", cause=BUDGET_SPENT))
        pool -= reservation.reserved if affordable else 0.0
    return attempts


def _amounts(study: Study, terms: RunTerms | None, job: Job, pool: float) -> dict[str, float]:
    return terms.amounts(job) if terms and job.kind == "run" else check_amounts(study, job, pool)


def is_alive(attempt: Attempt, slurm_queue: Collection[str] | None = None) -> bool:
    """Whether an open attempt is still queued or running. In doubt it is."""
    if attempt.slurm_job:
        return slurm_queue is None or attempt.slurm_job in slurm_queue
    charge, reservation = attempt.last_charge, attempt.reservation
    process, silence = (charge.process, charge.at) if charge else (reservation.launcher, reservation.at)
    silence = time.time() - silence
    if not process.is_here:
        return silence < _SILENCE_SECONDS
    if process.is_alive() or (not charge and silence < _SPAWN_SECONDS):
        return True
    newer = read_attempt(attempt.folder)  # it may have started or been queued since it was read
    return newer is not None and newer != attempt and not newer.ending and is_alive(newer)


def close(study: Study, attempt: Attempt, ending: Ending) -> None:
    """End an attempt whose worker is gone."""
    if study.has_moved:  # writing would bring back its old folder
        return
    job = study.plan.jobs[attempt.reservation.job]
    study = study.reread_job(job)
    remove_partial(study.job_folder(job) / CHECKPOINT)
    progressed = job.kind == "run" and study.kept_seconds(job) > attempt.reservation.kept
    attempt.end(replace(study.true_ending(job, ending), progressed=progressed))
    if job.kind == "run" and not study.is_done(job):
        result = study.reread_job(job).result_of(job)
        described = {"config": to_plain(study.config_of(job)), "hashes": study.plan.hashes_of(job.arm)}
        with suppress(OSError):  # on a full disk; readers take all of this from the ledger anyway
            write_json(study.job_folder(job) / RESULT, replace(result, **described))


def close_unstarted(study: Study, attempts: list[Attempt], cause: str, *, needs_user: bool = True) -> None:
    """Give back the reservations among `attempts` that were never launched."""
    folders = {attempt.folder for attempt in attempts}
    for attempt in study.reread().open_attempts:
        if attempt.folder in folders and not (attempt.last_charge or attempt.slurm_job):
            close(study, attempt, Ending(status="interrupted", cause=cause, needs_user=needs_user))


def _awaited_checks(study: Study) -> list[Job]:
    """The timing waits for the other checks, and so has a local machine to itself."""
    unresolved = [
        job
        for job in study.plan.jobs.values()
        if job.kind != "run" and not (study.is_done(job) or study.has_failed(job))
    ]
    # Which checks can be reused is known only once the base model's job has named the device.
    first = [job for job in unresolved if job.kind == "base" and study.plan.reuse]
    first = first or [job for job in unresolved if job.kind != "timing"]
    return first or (unresolved if len(study.contenders) > 1 else [])


def _may_start(study: Study, job: Job) -> bool:
    if study.is_open(job):
        return False
    recent = study.attempts_of(job)[study.control.forgiven.get(job.name, 0) :]
    endings = [attempt.ending for attempt in recent if attempt.ending]
    # A submission that a busy Slurm never took says nothing about the job.
    launched = [each for each in recent if study.plan.slurm is None or each.slurm_job or each.last_charge]
    setbacks = sum(not each.ending.progressed for each in launched if each.ending)
    return setbacks <= study.plan.config.budget.restarts and not any(ending.needs_user for ending in endings)
