"""The smallest difference that a plan is likely to detect, before anything has run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import sqrt
from pathlib import Path
from statistics import fmean

from ablation.analysis.comparisons import foreign_runs, paired_scores
from ablation.analysis.imported import judge_import
from ablation.analysis.verdicts import MIN_SEEDS
from ablation.config import Metric, StudyConfig
from ablation.errors import UsageError, require
from ablation.stats.intervals import Spread, items_to_see, size_to_detect
from ablation.study.record.imported import is_imported, read_import
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study
from ablation.study.record.waves import trainable
from ablation.study.store import read_study

# The least and the most by which a run's success varied in studies of SmolLM2-135M.
_RUN_DEVIATIONS = 0.039, 0.085


@dataclass(frozen=True)
class Prior:
    """The standard deviations of a paired difference, as in `Spread`, and where they come from."""

    seed: float
    item: float
    source: str
    least_seed: float | None = None  # if the spread is known only as a range, of which `seed` is the top


@dataclass(frozen=True, kw_only=True)
class Forecast:
    stage: int
    look: int
    seeds: int
    detectable: float | None  # None with too few seeds for a verdict
    at_best: float | None  # at the bottom of the prior's range
    to_halve: Spread | None  # the seeds and items that would halve it


def read_prior(settings: StudyConfig) -> Prior:
    if isinstance(settings.prior, str):
        try:
            return _measured(Path(settings.prior).expanduser(), settings.metric, settings.prior)
        except UsageError as error:
            raise UsageError(f"study.prior must be a number or an earlier study's folder. {error}") from error
    words = "a run's success has a standard deviation of"
    if settings.prior:
        return Prior(sqrt(2) * settings.prior, 0.0, f"{words} {settings.prior:g}, as study.prior says")
    least, most = _RUN_DEVIATIONS
    source = f"{words} {least:g} to {most:g}, as measured on a small model; set study.prior to your own"
    return Prior(sqrt(2) * most, 0.0, source, sqrt(2) * least)


def forecasts(plan: Plan, prior: Prior) -> Iterator[Forecast]:
    """For each planned look at each stage that compares arms."""
    for wave in plan.waves:
        if wave.purpose != "look" or not trainable(plan.arm(wave.stage, name) for name in wave.arms[1:]):
            continue
        for look in range(plan.config.study.looks):
            design = Spread(prior.seed, prior.item, len(wave.seeds) * 2**look, plan.estimate.items)
            found = design.detectable(wave.confidence) if design.seeds >= MIN_SEEDS else None
            halving = size_to_detect(design, found / 2, wave.confidence) if found else None
            best = found and prior.least_seed and replace(design, seed=prior.least_seed).detectable(wave.confidence)
            yield Forecast(
                stage=wave.stage, look=look + 1, seeds=design.seeds, detectable=found, at_best=best, to_halve=halving
            )


def items_for_equivalence(plan: Plan) -> int | None:
    """How many items it takes to call arms that answer alike `equivalent`, if the plan has fewer."""
    levels, margin = [wave.confidence for wave in plan.waves if wave.purpose == "look"], plan.config.study.margin
    needed = items_to_see(margin, max(levels)) if levels and 0 < margin < 1 else 0
    return needed if needed > plan.estimate.items else None


def _measured(folder: Path, metric: Metric, name: str) -> Prior:
    """Pooled over the comparisons of its last stage that has any. An import has only its own metric."""
    if is_imported(folder):
        findings = judge_import(read_import(folder))
        spreads = [found.spread for found in findings.comparisons if found.spread]
        words: str = findings.imported.metric
    else:
        study = read_study(folder)
        words = metric = "sampled" if metric == "curve" != study.plan.config.study.metric else metric
        spreads = _spreads(study, 2, metric) or _spreads(study, 1, metric)
    require(spreads, f"{name} has no comparison on {MIN_SEEDS} seeds or more to measure the spread from.")
    seed, item = (sqrt(fmean(getattr(each, part) ** 2 for each in spreads)) for part in ("seed", "item"))
    require(seed, f"The runs of {name} never differed, so they say nothing of the spread.")
    source = (
        f"differences in {words} success vary by {seed:.2g} between seeds and {item:.2g} between items, as in {name}"
    )
    return Prior(seed, item, source)


def _spreads(study: Study, stage: int, metric: Metric) -> list[Spread]:
    foreign = foreign_runs(study)
    baseline, *others = [
        {run.job.seed: run for run in study.runs_of(arm) if run.job.name not in foreign and run.scores(metric)}
        for arm in study.plan.stage(stage)
    ] or [{}]
    paired = ([(baseline[seed], run) for seed, run in runs.items() if seed in baseline] for runs in others)
    enough = (pairs for pairs in paired if len(pairs) >= MIN_SEEDS)
    return [paired_scores(pairs, lambda run: run.scores(metric)).judged_spread for pairs in enough]
