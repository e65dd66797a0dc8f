"""Each arm against its stage's baseline: what changed, what it cost, and what it did to held-out success."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any, Literal

from ablation.config import FROZEN_GROUPS, STAGE_GROUPS
from ablation.schema import to_plain
from ablation.stats import Interval, Spread, bonferroni, compare, cost_ratio, mean_interval, spread
from ablation.study.record.plan import Arm
from ablation.study.record.runs import Run
from ablation.study.record.study import Study

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
Pair = tuple[Run, Run]  # the baseline's run and the arm's, on one seed

MIN_SEEDS = 3
COLLAPSE_DROP = 0.05  # near zero success, a halving can be the evaluation's noise


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """An entry of `verdict.json`. Differences are arm minus baseline, and costs are arm over baseline."""

    stage: int
    arm: str
    baseline: str
    confidence: float  # of each interval here, so that a stage's hold together at 95%
    verdict: Verdict | None = None
    reason: str | None = None  # why there is no verdict, or why the interval did not decide it
    refused: bool = False  # runs differ in what should be frozen
    difference: Interval | None = None  # in held-out success, by `study.metric`
    baseline_success: float | None = None
    arm_success: float | None = None
    seeds: tuple[int, ...] = ()  # those with a whole pair
    seed_differences: tuple[float, ...] = ()
    spread: Spread | None = None
    missing_seeds: tuple[int, ...] = ()
    unmatched_seeds: tuple[int, ...] = ()  # compared all the same: dropping runs by how they went would bias
    baseline_collapses: int = 0
    arm_collapses: int = 0
    gate_passed: bool | None = None  # of a stage-1 arm
    rollout_cost: Interval | None = None
    update_cost: Interval | None = None
    step_cost: Interval | None = None
    contrast_difference: Interval | None = None
    cheaper_update: bool = False  # the kernel claim: it passed the gate, and its update cost is measurably lower


def judge(difference: Interval, margin: float) -> Verdict:
    if -margin < difference.low and difference.high < margin:
        return "equivalent"
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "inconclusive"


def compare_arms(study: Study, foreign: dict[str, list[str]]) -> list[Comparison]:
    """Every arm but the baselines. `foreign` is what `foreign_runs` found."""
    return [_compare_arm(study, arm, foreign) for stage in STAGE_GROUPS for arm in study.plan.stage(stage)[1:]]


def runs_of(study: Study, arm: Arm) -> list[Run]:
    return [run for run in study.runs if (run.job.arm.stage, run.job.arm.name) == (arm.stage, arm.name)]


def collapsed_runs(study: Study, arm: Arm) -> list[Run]:
    """Those that diverged, or ended under half of the arm's median success or of the base model's."""
    scored = [(run, run.result.held_out_success or 0.0) for run in runs_of(study, arm) if run.result.is_final]
    if not scored:
        return []
    usual = max(median(success for _, success in scored), scored[0][0].result.base_held_out_success or 0.0)
    return [run for run, success in scored if run.result.diverged or success < min(usual / 2, usual - COLLAPSE_DROP)]


def foreign_runs(study: Study) -> dict[str, list[str]]:
    """By job name, the frozen things in which a finished run differs from its study."""
    finished = [run for run in study.runs if run.result.is_final]
    revisions = Counter(run.result.model_revision for run in finished if run.result.status == "completed")
    planned = {group: to_plain(getattr(study.plan.config, group)) for group in FROZEN_GROUPS}
    evaluation = study.base.evaluation if study.base else next(filter(None, (r.evaluation for r in finished)), None)
    suite = [(item.id, len(item.sampled)) for item in evaluation.items] if evaluation else []
    found = {}
    for run in finished:
        result = run.result
        differing = [name for name, value in study.plan.hashes.items() if result.hashes.get(name) != value]
        differing += [group for group, keys in planned.items() if not _agrees(keys, result.config.get(group))]
        if result.status == "completed" and result.model_revision != revisions.most_common(1)[0][0]:
            differing.append("model revision")
        if run.evaluation and [(item.id, len(item.sampled)) for item in run.evaluation.items] != suite:
            differing.append("evaluated items")
        if differing:
            found[run.job.name] = list(dict.fromkeys(differing))
    return found


def _agrees(planned: Any, recorded: Any) -> bool:
    """In every key that the run recorded: reading a plan fills in keys that later releases added."""
    if isinstance(planned, dict) and isinstance(recorded, dict):
        return all(key in planned and _agrees(planned[key], value) for key, value in recorded.items())
    return planned == recorded


def _compare_arm(study: Study, arm: Arm, foreign: dict[str, list[str]]) -> Comparison:
    baseline, family = study.plan.stage(arm.stage)[0], study.plan.comparisons(arm.stage)
    comparison = Comparison(stage=arm.stage, arm=arm.name, baseline=baseline.name, confidence=bonferroni(family))
    if arm.stage == 1:
        comparison = replace(comparison, gate_passed=study.passed(arm))
        if exclusion := study.exclusion(arm):
            return replace(comparison, reason=exclusion)
        if exclusion := study.exclusion(baseline):
            return replace(comparison, reason=f"Its baseline did not train. {exclusion}")
        comparison = _with_timed_costs(comparison, study)
    pairs = list(zip(runs_of(study, baseline), runs_of(study, arm), strict=True))
    if strangers := [run.job.name for pair in pairs for run in pair if run.job.name in foreign]:
        differing = ", ".join(dict.fromkeys(key for name in strangers for key in foreign[name]))
        which = strangers[0] + (f" and {len(strangers) - 1} more differ" if strangers[1:] else " differs")
        reason = f"The comparison is refused, because {which} from the study in what must be frozen: {differing}."
        return replace(comparison, refused=True, reason=reason)
    collapses = [len(collapsed_runs(study, side)) for side in (baseline, arm)]
    comparison = replace(comparison, baseline_collapses=collapses[0], arm_collapses=collapses[1])
    return _with_success(_with_training_costs(comparison, pairs), study, pairs)


def _with_success(comparison: Comparison, study: Study, pairs: list[Pair]) -> Comparison:
    settings = study.plan.config.study
    scored = {run.job.seed: (base.scores(settings.metric), run.scores(settings.metric)) for base, run in pairs}
    whole = {seed: (before, after) for seed, (before, after) in scored.items() if before and after}
    comparison = replace(
        comparison,
        seeds=tuple(whole),
        missing_seeds=tuple(seed for seed in scored if seed not in whole),
        unmatched_seeds=tuple(run.job.seed for base, run in pairs if not (base.matched and run.matched)),
    )
    if not whole:
        return replace(comparison, reason="No seed has both of its runs.")
    before, after = zip(*whole.values(), strict=True)
    comparison = replace(
        comparison,
        baseline_success=fmean(map(fmean, before)),
        arm_success=fmean(map(fmean, after)),
        seed_differences=tuple(fmean(second) - fmean(first) for first, second in whole.values()),
    )
    if len(whole) < MIN_SEEDS:
        return replace(comparison, reason=f"A verdict needs {MIN_SEEDS} paired seeds, and it has {len(whole)}.")
    difference = compare(before, after, confidence=comparison.confidence)
    comparison = replace(comparison, difference=difference, spread=spread(before, after))
    if comparison.baseline_success == comparison.arm_success == 0:
        reason = "No run of either arm solved an item, so the metric cannot tell them apart."
        return replace(comparison, verdict="inconclusive", reason=reason)
    return replace(comparison, verdict=judge(difference, settings.margin))


def _with_timed_costs(comparison: Comparison, study: Study) -> Comparison:
    """In stage 1, costs come from the side-by-side timing, where the arms did the same work."""
    before, after = study.timings.get(comparison.baseline), study.timings.get(comparison.arm)
    if not before or not after:
        return comparison
    update = _ratio(before.update_seconds, after.update_seconds, comparison.confidence)
    return replace(
        comparison,
        rollout_cost=_ratio(before.rollout_seconds, after.rollout_seconds, comparison.confidence),
        update_cost=update,
        step_cost=_ratio(before.step_seconds, after.step_seconds, comparison.confidence),
        cheaper_update=bool(comparison.gate_passed and update and update.high < 1),
    )


def _with_training_costs(comparison: Comparison, pairs: list[Pair]) -> Comparison:
    """Contrast, and in stage 2 the costs of a step, come from the runs, paired by seed."""
    trained = [pair for pair in pairs if all(run.result.status == "completed" and run.result.steps for run in pair)]
    if len(trained) < MIN_SEEDS:
        return comparison
    gaps = [_contrast_gap(base, run) for base, run in trained]
    comparison = replace(comparison, contrast_difference=mean_interval(gaps, confidence=comparison.confidence))
    if comparison.stage == 1:
        return comparison

    def ratio(*phases: str) -> Interval | None:
        before, after = (
            [sum(getattr(run.result, phase) or 0.0 for phase in phases) / run.result.steps for run in side]
            for side in zip(*trained, strict=True)
        )
        return _ratio(before, after, comparison.confidence)

    return replace(
        comparison,
        rollout_cost=ratio("rollout_seconds"),
        update_cost=ratio("update_seconds"),
        step_cost=ratio("rollout_seconds", "update_seconds"),
    )


def _contrast_gap(base: Run, run: Run) -> float:
    """Contrast moves as a model learns, so implementations of one algorithm are compared on the steps both took."""
    shared = list(zip(base.steps, run.steps, strict=False)) if run.job.arm.stage == 1 else []
    if shared:
        return fmean(own.contrast_rate - usual.contrast_rate for usual, own in shared)
    return (run.result.contrast_rate or 0.0) - (base.result.contrast_rate or 0.0)


def _ratio(before: Sequence[float], after: Sequence[float], confidence: float) -> Interval | None:
    measured = len(before) == len(after) >= 2 and min(*before, *after) > 0
    return cost_ratio(before, after, confidence=confidence) if measured else None
