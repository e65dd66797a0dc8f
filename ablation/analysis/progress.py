"""How far a study has come: each arm's runs so far, and the device time that the planned runs still need."""

from dataclasses import dataclass
from statistics import fmean

from ablation.records import mean_or_none
from ablation.study.record.plan import Job
from ablation.study.record.reuse import Reuse
from ablation.study.record.runs import Run
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_SHARE_OF_STEPS = 4  # the first and the last quarter of a run's steps stand for its start and its present


@dataclass(frozen=True, kw_only=True)
class ArmProgress:
    arm: Arm
    finished: int  # these two count its tuning too
    planned: int
    successes: list[float]  # held-out, of each finished run
    first_reward: float | None  # in training, over its runs so far, those under way included
    latest_reward: float | None


def arm_progress(study: Study, arm: Arm) -> ArmProgress:
    runs = [run for run in study.runs_of(arm) + study.tuning_runs_of(arm) if run.result.status != "skipped"]
    # Until it has a run of its own, its tuning is all that there is to see.
    stepped = [run for run in study.runs_of(arm) if run.steps] or [run for run in runs if run.steps]
    rewards = [([step.reward for step in run.steps], -(-len(run.steps) // _SHARE_OF_STEPS)) for run in stepped]
    return ArmProgress(
        arm=arm,
        finished=sum(run.result.is_final for run in runs),
        planned=len(runs),
        successes=[success for run in runs if (success := run.result.held_out_success) is not None],
        first_reward=mean_or_none(fmean(own[:count]) for own, count in rewards),
        latest_reward=mean_or_none(fmean(own[-count:]) for own, count in rewards),
    )


def seconds_left(study: Study) -> list[float] | None:
    """The wall time that each unfinished run still needs. None until the checks have settled the allowance."""
    if not (settlement := study.settlement):
        return None
    plan, free = study.plan, Reuse.of(study).free
    trained = [run for run in study.runs if run.result.status == "completed" and not run.result.reused_from]
    guess = settlement.allowance
    if steps := plan.config.budget.steps:
        guess = min(guess, settlement.restart_reserve + steps * fmean(plan.estimate.steps.values()))

    def usual(runs: list[Run]) -> float | None:
        return mean_or_none(run.result.device_seconds / run.job.share for run in runs)

    by_arm = {arm.key: usual([run for run in trained if run.job.arm.key == arm.key]) for arm in plan.arms}
    anyone = usual(trained) or guess + settlement.evaluation_reserve

    def left(job: Job) -> float:
        running = [each.reservation.kept + each.device_seconds for each in study.attempts_of(job) if not each.ending]
        return max(0.0, (by_arm[job.arm.key] or anyone) * job.share - (sum(running) or study.kept_seconds(job)))

    unfinished = (*filter(study.is_open, plan.jobs_of("run")), *study.waiting_runs)
    return [left(job) / plan.devices(job) for job in unfinished if not (job.name in free or study.reason_to_skip(job))]
