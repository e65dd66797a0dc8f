"""Fixes stage 1's winner and every run's allowance from what the checks measured. Held-out success plays no part."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ablation.config import RunConfig
from ablation.config.support import check_supported
from ablation.errors import UsageError
from ablation.study.budget.estimates import divide_budget, shortfall
from ablation.study.record.plan import with_implementation
from ablation.study.record.results import BaseResult, Settlement
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm


def settle(study: Study, base: BaseResult) -> Settlement:
    plan, devices = study.plan, study.plan.config.runtime.world_size
    checks = sum(attempt.device_seconds for attempt in study.attempts if attempt.ending)
    checks += plan.base_cost_in_run(base.evaluation.seconds + base.mark_seconds)
    winner, reason = choose_winner(study)
    runs = sum(not study.reason_to_skip(job) for job in plan.jobs_of("run"))
    steps = {name: fmean(study.timed_steps(name) or [guess]) for name, guess in plan.estimate.steps.items()}
    costs = replace(
        plan.estimate,
        startup=base.startup_seconds,
        evaluation=base.evaluation.seconds,
        mark=base.mark_seconds,
        steps=steps,
    )
    price = divide_budget(plan.config, costs, checks, runs)
    # Budget is spent by now, and the first start-up is the slowest, so only a hopeless allowance is refused.
    hopeless = price.allowance < devices * min(costs.startup, plan.estimate.startup)
    return Settlement(
        winner=winner,
        reason=reason,
        allowance=max(0.0, price.allowance),
        evaluation_reserve=price.evaluation_reserve,
        restart_reserve=devices * (base.startup_seconds + plan.estimate.engine_start),
        refusal=reason if plan.stage(1) and not winner else shortfall(plan.config, price) if hopeless else None,
    )


def choose_winner(study: Study) -> tuple[str | None, str]:
    """The arm with the fewest seconds a step. The baseline stays unless the cost interval excludes "no change"."""
    if not study.plan.stage(1):
        return None, "A single run has no stage 1."
    later = [config for arm in study.plan.stage(2) for config in arm.configs]
    barred = {arm.name: cannot_train(study, arm, later) for arm in study.contenders}
    note = "".join(f" {name} does not compete: it cannot run all of stage 2." for name, why in barred.items() if why)
    able = [arm for arm in study.contenders if not barred[arm.name]]
    if not able:
        return None, " ".join(["No arm that passed the gate can run stage 2.", *map(str, barred.values())])
    if len(study.plan.stage(1)) == 1:
        return able[0].name, "It was the only implementation in the plan."
    if len(able) == 1:
        return able[0].name, f"{able[0].name} is the only arm that passed the gate and can train stage 2 here.{note}"
    seconds = {arm.name: times for arm in able if (times := study.timed_steps(arm.name))}
    if not seconds:
        return able[0].name, f"The timing failed, so {able[0].name} stays.{note}"
    name, reason = _cheapest(study, seconds)
    return name, reason + note


def cannot_train(study: Study, implementation: Arm, configs: Sequence[RunConfig]) -> str | None:
    """Why a stage-1 arm's options cannot run all of `configs`, if so."""
    lacking = [option for option in implementation.gates if option in study.gates and study.gates[option].lacks_entropy]
    own = study.base.entropy_objectives if study.base else ()
    if lacking and any(config.objective.entropy_bonus or config.objective.target in own for config in configs):
        return f"{lacking[0]} gives no gradient for the entropy, which an objective trains on."
    return unsupported([with_implementation(config, implementation.config) for config in configs])


def unsupported(configs: Sequence[RunConfig]) -> str | None:
    try:
        for config in configs:
            check_supported(config)
    except UsageError as error:
        return str(error)
    return None


def _cheapest(study: Study, seconds: dict[str, list[float]]) -> tuple[str, str]:
    from ablation.bench.head_claim import claim_of  # here, because numpy would slow the start of every job
    from ablation.stats.ratios import cost_ratio

    baseline, *others = seconds
    if not others:
        return baseline, f"{baseline} is the only arm whose timing finished."
    usual = study.plan.arm(1, baseline)
    confidence = study.plan.looks_at(usual)[0].confidence
    ratios = {name: cost_ratio(seconds[baseline], seconds[name], confidence=confidence) for name in others}
    methods = dict.fromkeys(others, "A")
    for name, whole in ratios.items():
        head, own = study.head_timings.get(name), study.plan.arm(1, name).config
        # Whole steps are too noisy to show a kernel that is a small part of them.
        if head and whole.low < 1 <= whole.high and replace(own, kernel=usual.config.kernel) == usual.config:
            claim = claim_of(head, study.timings[name], confidence) if head.rival == baseline else None
            if claim:
                ratios[name], methods[name] = claim.step_cost, "Going by its head, timed alone, a"
    cheaper = [name for name, ratio in ratios.items() if ratio.high < 1]
    if not cheaper:
        return baseline, f"{baseline} stays: no other arm's cost interval lies below it."
    name = min(cheaper, key=lambda name: ratios[name].mean)
    cost = f"{ratios[name].mean:.2f} ({ratios[name].low:.2f} to {ratios[name].high:.2f})"
    return name, f"{methods[name]} step of {name} costs {cost} times {baseline}'s."
