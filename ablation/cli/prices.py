"""What `ablate plan` says of a study's price, and of what that buys."""

from dataclasses import replace

from ablation.analysis.forecast import (
    WIDENING,
    Forecast,
    Prior,
    design_to_detect,
    enough_items,
    forecasts,
    items_for_equivalence,
)
from ablation.cli.views import in_hours, say
from ablation.config import STAGE_GROUPS
from ablation.stats.intervals import POWER
from ablation.study.budget.estimates import Load, Price, hours_of, rounded_up
from ablation.study.record.plan import Plan
from ablation.study.record.waves import MAX_RUNS, trainable
from ablation.text import columns


def show_price(plan: Plan, price: Price) -> None:
    budget = plan.config.budget
    starting = plan.estimate.startup + plan.estimate.engine_start
    training = max(0.0, price.allowance - plan.config.runtime.world_size * starting)
    counts = sorted(int(training / step) for step in plan.estimate.steps.values())
    spread = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
    fits = f"at most {budget.steps}" if budget.steps else f"about {spread}"
    runs = sum(job.kind == "run" and not job.is_tuning for job in plan.paid_jobs)
    least, most = (
        Load.of(plan, (job for job in plan.paid_jobs if job.is_tuning), at_cap=at_cap).seconds(
            plan, price.allowance, price.evaluation_reserve
        )
        for at_cap in (False, True)
    )
    tuning = [("tuning", in_hours(least), "at the least"), ("more tuning", in_hours(most - least), "up to its cap")]
    rows = [
        ("estimated price", "hours", ""),
        ("base evaluation, gate, timing", in_hours(price.checks), ""),
        *(tuning if most else ()),
        ("training", in_hours(runs * price.allowance), f"{runs} runs x {price.allowance:,.0f} s allowance"),
        ("evaluations", in_hours(runs * price.evaluation_reserve), f"x {price.evaluation_reserve:,.0f} s"),
        ("contingency", in_hours(price.contingency), "for restarts"),
    ]
    left = budget.device_seconds - price.contingency - price.checks - most
    if budget.run_hours and (left := left - runs * (price.allowance + price.evaluation_reserve)) > 0:
        rows.append(("left for later looks", in_hours(left), "what no look needs is not spent"))
    rows.append(("total", f"{budget.hours:.3f}", f"device-hours; {fits} steps a run"))
    say(f"\n{columns(rows)}\nThe allowance is settled from measured costs before the first run.")
    if device := plan.estimate.measured_on:
        say(f"Times and memory are from what `ablate doctor` measured on {device}, in {plan.config.study.measured}.")


def show_forecasts(plan: Plan, price: Price, prior: Prior) -> None:
    found = list(forecasts(plan, prior))
    if not found:
        return
    rows = [("stage", "look", "seeds", "detects", "to halve that", "if no arm is decided before it")]
    for each in found:
        halving = "" if not each.to_halve else f"{each.to_halve.seeds:,} seeds"
        if each.to_halve and each.to_halve.items > plan.estimate.items:
            halving += f" and eval.items={each.to_halve.items}"
        detects = " to ".join(f"{end:.3f}" for end in (each.at_best, each.detectable) if end) or "nothing"
        rows.append((str(each.stage), str(each.look), str(each.seeds), detects, halving, _cost(plan, price, each)))
    say(
        f"\nThe smallest difference in success that each look is likely to detect ({POWER:.0%} power), "
        f"if {prior.source}:\n{columns(rows if plan.config.study.looks > 1 else [row[:-1] for row in rows])}"
    )
    if found[-1].look > 1:
        _show_all_looks(plan, price, found[-1])
    if items := enough_items(plan, prior):
        say(
            f"Runs differ far more than items do: eval.items={items} would widen the intervals by {WIDENING:.0%} at "
            f"most, and make evaluation about {1 - items / plan.estimate.items:.0%} cheaper."
        )
    if needed := items_for_equivalence(plan):
        say(
            f"{plan.estimate.items:,} held-out items are too few to call two arms `equivalent` for answering alike. "
            f"Within study.margin={plan.config.study.margin:g}, that takes {needed:,}."
        )
    if plan.config.study.looks == 1:
        say("With study.looks=2 or 3, `ablate extend` could build on these runs. Now it would start on new seeds.")


def _cost(plan: Plan, price: Price, forecast: Forecast) -> str:
    """The most that a later look costs, and whether this budget buys it."""
    if forecast.look == 1:
        return ""
    least, most = (_hours_through(plan, price, forecast, at_cap=at_cap) for at_cap in (False, True))
    hours, when = plan.config.budget.hours, "with `ablate extend`"
    if forecast.stage == 2 and least <= hours:
        when = "within this budget" if most <= hours else "within this budget, unless tuning takes it"
    runs = len(trainable(plan.stage(forecast.stage))) * forecast.seeds // 2
    return f"{hours_of(plan, price, Load(runs)):.3f} more hours, {when}"


def _hours_through(plan: Plan, price: Price, forecast: Forecast, *, at_cap: bool) -> float:
    first = Load.of(plan, plan.paid_jobs, at_cap=at_cap)
    later = len(trainable(plan.stage(forecast.stage))) * (forecast.seeds - len(plan.seeds))
    return hours_of(plan, price, first._replace(whole=first.whole + later), price.checks)


def _show_all_looks(plan: Plan, price: Price, last: Forecast) -> None:
    least, most = (_hours_through(plan, price, last, at_cap=at_cap) for at_cap in (False, True))
    capped = f", or {most:.3f} if every arm's tuning reaches its cap" if most > least else ""
    looks = f"{last.look} looks at every arm of stage {last.stage}"
    say(f"With {looks}, the study costs {least:.3f} device-hours{capped}.")


def show_design(plan: Plan, price: Price, prior: Prior, difference: float) -> None:
    if not (design := design_to_detect(plan, prior, difference)):
        say(f"study.detect={difference:g} is out of reach: the study compares no arms, or no number of seeds would do.")
        return
    trained = sum(len(trainable(plan.stage(stage))) for stage in STAGE_GROUPS if plan.trains(stage))
    each_seed = trained - (plan.trains(1) and plan.trains(2))  # stage 2's baseline is stage 1's winner
    later = len(trainable(plan.stage(design.stage))) * (design.seeds - design.first_seeds)
    tuning = Load.of(plan, (job for job in plan.paid_jobs if job.is_tuning))
    load = tuning._replace(whole=tuning.whole + each_seed * design.first_seeds + later)
    more_items = price.evaluation_reserve * design.items / plan.estimate.items
    hours = rounded_up(hours_of(plan, replace(price, evaluation_reserve=more_items), load, price.checks))
    keys = [f"'seed=range(0,{design.first_seeds})'", f"budget.hours={hours:g}"]
    if not (plan.config.budget.run_hours or plan.config.budget.steps):
        keys.append(f"budget.run_hours={price.allowance / 3600:.3g}")
    keys += [f"eval.items={design.items}"] * (design.items > plan.estimate.items)
    seeds = " to ".join(dict.fromkeys(f"{count:,}" for count in (design.fewest_seeds, design.seeds)))
    by = f" by look {plan.config.study.looks}" if plan.config.study.looks > 1 else ""
    advice = f"Give: {' '.join(keys)}" if sum(load) <= MAX_RUNS else f"That is over the {MAX_RUNS:,} runs of a study."
    say(
        f"To detect a difference of {difference:g} in stage {design.stage}{by} takes {seeds} seeds, and up to "
        f"{hours:,g} device-hours. {advice}"
    )
