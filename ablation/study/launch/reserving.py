"""Reserves budget for jobs before they launch, so that what is spent and promised never passes the total."""

import time
from collections.abc import Sequence

from ablation.study.budget.estimates import check_cost
from ablation.study.launch.schedule import close, waiting_runs
from ablation.study.record.ledger import Attempt, Ending, Reservation, reserve
from ablation.study.record.plan import Job
from ablation.study.record.processes import Process
from ablation.study.record.results import Settlement
from ablation.study.record.study import Study

OVERDRAFT = 0.01  # of the budget: worth spending to let a job that is nearly done finish

_CHECK_OVERRUN = 10  # times its estimate
_RUN_OVERRUN_SECONDS = 60.0


def reserve_jobs(study: Study, jobs: Sequence[Job], gpus: Sequence[str] = ()) -> list[Attempt]:
    """Claim an attempt at each job. One that another process claimed first, or that cannot be paid, is left out."""
    pool = uncommitted(study)
    terms = _RunTerms(study, study.settlement, pool) if study.settlement else None
    attempts = []
    for job in jobs:
        devices = study.plan.devices(job)
        amounts = terms.amounts(job) if terms else _unsettled_amounts(study, job, pool)
        affordable = 0 < amounts["reserved"] <= pool + OVERDRAFT * study.plan.config.budget.device_seconds / 2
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
            close(study, attempt, Ending(status="failed", cause="The budget ran out before it could start."))
        pool -= reservation.reserved if affordable else 0.0
    return attempts


def uncommitted(study: Study) -> float:
    """Device-seconds that no attempt has spent or reserved."""
    return study.plan.config.budget.device_seconds - sum(attempt.committed for attempt in study.attempts)


def _unsettled_amounts(study: Study, job: Job, pool: float) -> dict[str, float]:
    budget = study.plan.config.budget
    if job.kind == "run":  # a single run, which settles its own allowance
        return {"reserved": pool, "limit": pool + OVERDRAFT * budget.device_seconds}
    cost = max(check_cost(study.plan, job), study.plan.estimate.startup)
    limit = min(max(_CHECK_OVERRUN * cost, budget.watchdog_seconds), budget.device_seconds / 2)
    return {"reserved": min(cost, pool), "limit": limit}


class _RunTerms:
    """Restarts and overruns draw on what is uncommitted beyond the waiting runs' claims: the contingency.

    Once that is gone, every waiting run gives up the same share of what it has left, so no arm pays alone.
    """

    def __init__(self, study: Study, settlement: Settlement, pool: float) -> None:
        self._settlement = settlement
        self._kept = {job.name: study.kept_seconds(job) for job in waiting_runs(study)}
        # A trained model's answers can be longer than the base model's, which the reserve was measured on.
        measured = [run.result.evaluation_seconds for run in study.runs if run.result.status == "completed"]
        self._evaluation = max(settlement.evaluation_reserve, sum(measured) / max(1, len(measured)))
        claims = sum(self._left(kept) for kept in self._kept.values())
        available = pool - sum(self._overhead(kept) for kept in self._kept.values())
        self._share = min(1.0, max(0.0, available / claims)) if claims else 1.0

    def amounts(self, job: Job) -> dict[str, float]:
        kept = self._kept[job.name]
        training = self._share * self._left(kept)
        if not kept:  # start-up comes out of the allowance, so it cannot be less
            training = max(training, min(self._settlement.restart_reserve, self._settlement.allowance))
        reserved = training + self._overhead(kept)
        limit = reserved + max(_RUN_OVERRUN_SECONDS, 3 * self._evaluation, reserved / 10)
        return {"reserved": reserved, "limit": limit, "allowance": kept + training, "kept": kept}

    def _left(self, kept: float) -> float:
        return max(0.0, self._settlement.allowance - kept)

    def _overhead(self, kept: float) -> float:
        return self._evaluation + (self._settlement.restart_reserve if kept else 0.0)
