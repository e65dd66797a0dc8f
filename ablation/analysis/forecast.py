"""The smallest difference that a plan is likely to detect, before anything has run."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import fmean

from ablation.analysis.comparisons import foreign_runs
from ablation.analysis.verdicts import MIN_SEEDS
from ablation.config import Metric, StudyConfig
from ablation.errors import UsageError, require
from ablation.stats.intervals import Spread, size_to_detect, spread
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study
from ablation.study.store import read_study

# Of a run's success, as measured on SmolLM2-135M with `minimum_short`. The curve's is net of what pairing removes.
_RUN_DEVIATIONS = {"sampled": 0.039, "greedy": 0.039, "curve": 0.044}


@dataclass(frozen=True)
class Prior:
    """The standard deviations of a paired difference, as in `Spread`, and where they come from."""

    seed: float
    item: float
    source: str


@dataclass(frozen=True, kw_only=True)
class Forecast:
    stage: int
    look: int
    seeds: int
    detectable: float | None  # None with too few seeds for a verdict
    to_halve: Spread | None  # the seeds and items that would halve it


def read_prior(settings: StudyConfig) -> Prior:
    if isinstance(settings.prior, str):
        try:
            return _measured(read_study(Path(settings.prior).expanduser()), settings.metric, settings.prior)
        except UsageError as error:
            raise UsageError(f"study.prior must be a number or an earlier study's folder. {error}") from error
    deviation = settings.prior or _RUN_DEVIATIONS[settings.metric]
    origin = "as study.prior says" if settings.prior else "as on a small model here; set study.prior to your own"
    return Prior(sqrt(2) * deviation, 0.0, f"a run's success has a standard deviation of {deviation:g}, {origin}")


def forecasts(plan: Plan, prior: Prior) -> Iterator[Forecast]:
    """For each planned look at each stage that compares arms."""
    for wave in plan.waves:
        if wave.purpose != "look" or all(plan.arm(wave.stage, name).interpreted for name in wave.arms[1:]):
            continue
        for look in range(plan.config.study.looks):
            design = Spread(prior.seed, prior.item, len(wave.seeds) * 2**look, plan.estimate.items)
            found = design.detectable(wave.confidence) if design.seeds >= MIN_SEEDS else None
            halving = size_to_detect(design, found / 2, wave.confidence) if found else None
            yield Forecast(stage=wave.stage, look=look + 1, seeds=design.seeds, detectable=found, to_halve=halving)


def _measured(study: Study, metric: Metric, name: str) -> Prior:
    """Pooled over the comparisons of its last stage that has any."""
    if metric == "curve" and study.plan.config.study.metric != "curve":
        metric = "sampled"
    spreads = _spreads(study, 2, metric) or _spreads(study, 1, metric)
    require(spreads, f"{name} has no comparison on {MIN_SEEDS} seeds or more to measure the spread from.")
    seed, item = (sqrt(fmean(getattr(each, part) ** 2 for each in spreads)) for part in ("seed", "item"))
    require(seed, f"The runs of {name} never differed, so they say nothing of the spread.")
    source = (
        f"differences in {metric} success vary by {seed:.2g} between seeds and {item:.2g} between items, as in {name}"
    )
    return Prior(seed, item, source)


def _spreads(study: Study, stage: int, metric: Metric) -> list[Spread]:
    foreign, spreads = foreign_runs(study), []
    tables = [
        {run.job.seed: row for run in study.runs_of(arm) if run.job.name not in foreign and (row := run.scores(metric))}
        for arm in study.plan.stage(stage)
    ]
    for table in tables[1:]:
        if len(seeds := [seed for seed in table if seed in tables[0]]) >= MIN_SEEDS:
            spreads.append(spread([tables[0][seed] for seed in seeds], [table[seed] for seed in seeds]))
    return spreads
