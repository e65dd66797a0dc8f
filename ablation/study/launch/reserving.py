"""Reserves budget for jobs before they launch, so that nothing trains past the total."""

import time
from collections.abc import Sequence

from ablation.study.budget.terms import OVERDRAFT, RunTerms, check_amounts
from ablation.study.launch.schedule import close
from ablation.study.record.ledger import Attempt, Ending, Reservation, reserve
from ablation.study.record.plan import Job
from ablation.study.record.processes import Process
from ablation.study.record.runs import holds_trained_weights
from ablation.study.record.study import Study

BUDGET_SPENT = "The budget ran out before it could start."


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
