"""What a job is granted when it launches, and what further waves would claim, from measured costs."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ablation.study.budget.estimates import check_cost
from ablation.study.record.plan import Job
from ablation.study.record.results import Settlement
from ablation.study.record.runs import holds_trained_weights
from ablation.study.record.study import Study
from ablation.study.record.waves import Addition, Wave

OVERDRAFT = 0.01  # of the budget: worth spending to let a job that is nearly done finish

_CHECK_OVERRUN = 10  # times its estimate
_RUN_OVERRUN_SECONDS = 60.0
_EVALUATION_HEADROOM = 2.0  # for a run that is only evaluated, since no budget may be left to overrun into
_STEPS_HEADROOM = 1.25  # over an arm's slowest run so far, so that a slower one still takes all of `budget.steps`


def check_amounts(study: Study, job: Job, pool: float) -> dict[str, float]:
    """The reservation of a job that has no settled allowance."""
    plan = study.plan
    if job.kind == "run":  # it has no checks before it, and settles its own allowance
        return {"reserved": pool, "limit": pool + OVERDRAFT * plan.budget_seconds}
    cost = max(check_cost(plan, job), plan.devices(job) * plan.estimate.startup)
    limit = min(
        max(_CHECK_OVERRUN * cost, plan.devices(job) * plan.config.budget.watchdog_seconds), plan.budget_seconds / 2
    )
    return {"reserved": min(cost, pool), "limit": limit}


class RunTerms:
    """Restarts and overruns draw on what is uncommitted beyond the waiting runs' claims: the contingency.

    Once that is gone, every waiting run gives up the same share of what it has left, so no arm pays alone.
    """

    def __init__(self, study: Study, settlement: Settlement) -> None:
        self._study, self._settlement = study, settlement
        self._kept = {job.name: study.kept_seconds(job) for job in study.waiting_runs}
        # A trained model's answers can be longer than the base model's, which the reserve was measured on.
        completed = [run for run in study.runs if run.result.status == "completed" and not run.job.is_tuning]
        measured = fmean([run.result.evaluation_seconds for run in completed] or [0.0])
        self._evaluation = max(settlement.evaluation_reserve, measured)
        claims = sum(self._claim(job, self._kept[job.name]) for job in study.waiting_runs)
        available = study.uncommitted - sum(map(self._overhead, self._kept.values()))
        self._share = max(0.0, available / claims) if claims else 1.0

    def amounts(self, job: Job) -> dict[str, float]:
        kept, allowance = self._kept[job.name], self._settlement.allowance
        if holds_trained_weights(self._study.job_folder(job)):  # it trained on what its earlier attempts were granted
            earlier = (attempt.reservation.allowance for attempt in reversed(self._study.attempts_of(job)))
            granted, reserved = next(filter(None, earlier), allowance), _EVALUATION_HEADROOM * self._overhead(kept)
        else:
            training = min(self._share * self._claim(job, kept), max(0.0, allowance - kept))
            if not kept:  # start-up comes out of the allowance, so it cannot be less
                training = max(training, min(self._settlement.restart_reserve, allowance))
            granted, reserved = kept + training, training + self._overhead(kept)
        limit = reserved + max(_RUN_OVERRUN_SECONDS, 3 * self._evaluation, reserved / 10)
        return {"reserved": reserved, "limit": limit, "allowance": granted, "kept": kept}

    def priced(self, waves: Sequence[Wave]) -> tuple[Wave, ...]:
        """Under `budget.steps` a run stops long before its allowance, so it claims what its arm's runs have needed."""
        if not self._study.plan.config.budget.steps:
            return tuple(waves)
        return tuple(replace(wave, prices={name: self._needed(wave, name) for name in wave.arms}) for wave in waves)

    def hours_for(self, addition: Addition) -> float:
        """What the new jobs of an addition claim, with a contingency of their own."""
        plan = self._study.plan
        new = [job for name, job in plan.grown(addition).jobs.items() if name not in plan.jobs]
        gates = sum(job.kind == "gate" for job in new)
        seconds = gates * self._study.spending["gate"] / len(plan.jobs_of("gate")) if gates else 0.0
        seconds += sum(self._claim(job, 0.0) + self._evaluation for job in new if job.kind == "run")
        return seconds / (1 - plan.config.budget.contingency) / 3600

    def _needed(self, wave: Wave, name: str) -> float:
        """An arm that has not run yet is taken to be as slow as the slowest run of any."""
        completed = [run for run in self._study.runs if run.result.status == "completed"]
        own = [run for run in completed if (run.job.arm.stage, run.job.arm.name) == (wave.stage, name)]
        looks = [run for run in own if not run.job.is_tuning]
        allowance = self._settlement.allowance
        slowest = max((run.result.allowance_used for run in looks or completed), default=allowance)
        return min(allowance, _STEPS_HEADROOM * slowest)

    def _claim(self, job: Job, kept: float) -> float:
        allowance = self._settlement.allowance
        expected = job.wave.prices.get(job.arm.name, allowance) if job.wave else allowance
        # A run that has outlasted its price still needs something to finish on.
        return max(0.0, expected - kept, min(allowance - kept, expected / 2) if expected < allowance else 0.0)

    def _overhead(self, kept: float) -> float:
        return self._evaluation + (self._settlement.restart_reserve if kept else 0.0)
