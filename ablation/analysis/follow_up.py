"""The study that would resolve an inconclusive comparison."""

import math
import shlex
from dataclasses import dataclass

from ablation.analysis.comparisons import Comparison
from ablation.stats import size_to_detect
from ablation.study.planning.draft import MAX_RUNS
from ablation.study.record.study import Study


@dataclass(frozen=True)
class FollowUp:
    seeds: int
    items: int
    hours: float  # of the whole study that `command` runs
    command: str | None  # None if one study cannot hold so many runs


def plan_follow_up(study: Study, comparison: Comparison) -> FollowUp | None:
    """The same study on new seeds, sized to detect the margin. None if the verdict stands, or no size would do."""
    plan, seen, settlement = study.plan, comparison.spread, study.settlement
    if comparison.verdict != "inconclusive" or comparison.reason or not seen or not settlement:
        return None
    needed = size_to_detect(seen, plan.config.study.margin, comparison.confidence)
    if not needed:
        return None
    growth = needed.items / seen.items
    runs = needed.seeds * sum(run.result.status != "skipped" for run in study.runs) / len(plan.seeds)
    checks = study.spending["gate"] + study.spending["timing"] + growth * study.spending["base"]
    seconds = checks + runs * (settlement.allowance + growth * settlement.evaluation_reserve)
    hours = _rounded_up(seconds / (1 - plan.config.budget.contingency) / 3600)
    # New seeds, because adding seeds until an interval excludes zero finds effects that are not there.
    first = max(plan.seeds) + 1
    settings = {"seed": f"range({first},{first + needed.seeds})", "budget.hours": str(hours)}
    if needed.items > seen.items:
        settings["eval.items"] = str(needed.items)
        generated = plan.config.task.options.get("sizes")
        if isinstance(generated, dict) and generated.get("held_out", math.inf) < needed.items:
            settings["task.sizes.held_out"] = str(needed.items)
    replaced = {*settings, "study.seeds"}
    kept = [word for word in shlex.split(plan.command) if word.partition("=")[0].lstrip("+") not in replaced]
    command = shlex.join([*kept, *(f"{key}={value}" for key, value in settings.items())])
    return FollowUp(needed.seeds, needed.items, hours, command if needed.seeds * len(plan.arms) <= MAX_RUNS else None)


def _rounded_up(value: float) -> float:
    """To three digits: more would be false precision, and fewer would change each run's allowance."""
    digits = 2 - math.floor(math.log10(value))
    return round(math.ceil(value * 10**digits) / 10**digits, digits)
