"""Fixes stage 1's winner and every run's allowance from what the checks measured. Held-out success plays no part."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.study.budget.estimates import divide_budget, shortfall
from ablation.study.record.plan import with_implementation
from ablation.study.record.results import BaseResult, Settlement
from ablation.study.record.study import Study
from ablation.training.support import check_supported


def settle(study: Study, base: BaseResult) -> Settlement:
    plan, devices = study.plan, study.plan.config.runtime.world_size
    checks = sum(attempt.device_seconds for attempt in study.attempts if attempt.ending)
    if plan.single:
        winner, reason, runs = None, "A single run has no stage 1.", 1
        checks += base.evaluation.seconds * devices
    else:
        winner, reason = choose_winner(study)
        runs = sum(not study.exclusion(job.arm) for job in plan.jobs_of("run"))
    steps = {name: fmean(study.timed_steps(name) or [guess]) for name, guess in plan.estimate.steps.items()}
    costs = replace(plan.estimate, startup=base.startup_seconds, evaluation=base.evaluation.seconds, steps=steps)
    price = divide_budget(plan.config, costs, checks, runs)
    # Budget is spent by now, and the first start-up is the slowest, so only a hopeless allowance is refused.
    hopeless = price.allowance < devices * min(costs.startup, plan.estimate.startup)
    return Settlement(
        winner=winner,
        reason=reason,
        allowance=max(0.0, price.allowance),
        evaluation_reserve=price.evaluation_reserve,
        restart_reserve=devices * base.startup_seconds,
        refusal=reason if not (winner or plan.single) else shortfall(plan.config, price) if hopeless else None,
    )


def choose_winner(study: Study) -> tuple[str | None, str]:
    """The arm with the fewest seconds a step. The baseline stays unless the cost interval excludes "no change"."""
    later = [arm.config for arm in study.plan.stage(2)]
    barred = {
        arm.name: unsupported([with_implementation(config, arm.config) for config in later]) for arm in study.contenders
    }
    note = "".join(f" {name} does not compete: it cannot run all of stage 2." for name, why in barred.items() if why)
    able = [arm for arm in study.contenders if not barred[arm.name]]
    if not able:
        return None, " ".join(["No arm that passed the gate can run stage 2.", *map(str, barred.values())])
    if len(able) == 1:
        return able[0].name, f"{able[0].name} is the only arm that passed the gate and can train stage 2 here.{note}"
    seconds = {arm.name: times for arm in able if (times := study.timed_steps(arm.name))}
    if not seconds:
        return able[0].name, f"The timing failed, so {able[0].name} stays.{note}"
    name, reason = _cheapest(seconds, study.plan.comparisons(1))
    return name, reason + note


def unsupported(configs: Sequence[RunConfig]) -> str | None:
    try:
        for config in configs:
            check_supported(config)
    except UsageError as error:
        return str(error)
    return None


def _cheapest(seconds: dict[str, list[float]], comparisons: int) -> tuple[str, str]:
    from ablation.stats import bonferroni, cost_ratio  # here, because scipy would slow the start of every job

    baseline, *others = seconds
    if not others:
        return baseline, f"{baseline} is the only arm whose timing finished."
    confidence = bonferroni(comparisons)
    ratios = {name: cost_ratio(seconds[baseline], seconds[name], confidence=confidence) for name in others}
    cheaper = [name for name, ratio in ratios.items() if ratio.high < 1]
    if not cheaper:
        return baseline, f"{baseline} stays: no other arm's cost interval lies below it."
    name = min(cheaper, key=lambda name: fmean(seconds[name]))
    ratio = ratios[name]
    return name, f"A step of {name} costs {ratio.mean:.2f} ({ratio.low:.2f} to {ratio.high:.2f}) times {baseline}'s."
