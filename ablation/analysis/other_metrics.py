"""Finds the metrics that moved against the one that a study is judged on."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ablation.analysis.comparisons import Comparison
from ablation.config.study import Metric
from ablation.study.record.runs import Run
from ablation.study.record.study import Study

_LEAST_MOVE = 0.01  # under a margin of 0, every rounding would count


class Move(NamedTuple):
    metric: str  # "sampled" or "greedy", at the end of the runs
    before: float
    after: float


def against_the_base_model(study: Study, runs: Sequence[Run]) -> list[Move]:
    """`runs` are those of one arm."""
    if not study.base:
        return []
    base = study.base.evaluation
    return _contrary(study, {metric: (base.success(metric), _mean(runs, metric)) for metric in _metrics(study)})


def against_the_baseline(study: Study, found: Comparison) -> list[Move]:
    usual, own = (
        [run for run in study.runs_of(study.plan.arm(found.stage, name)) if run.job.seed in found.seeds]
        for name in (found.baseline, found.arm)
    )
    return _contrary(study, {metric: (_mean(usual, metric), _mean(own, metric)) for metric in _metrics(study)})


def _metrics(study: Study) -> set[Any]:
    return {study.plan.config.study.metric, *(study.base.evaluation.metrics if study.base else ())}


def _mean(runs: Sequence[Run], metric: Metric) -> float | None:
    means = [fmean(scores) for run in runs if (scores := run.scores(metric))]
    return fmean(means) if means else None


def _contrary(study: Study, means: dict[str, tuple[float | None, float | None]]) -> list[Move]:
    """Both must have moved by the margin or more."""
    settings = study.plan.config.study
    moves = {
        metric: Move(metric, before, after)
        for metric, (before, after) in sorted(means.items())
        if before is not None and after is not None and abs(after - before) >= max(settings.margin, _LEAST_MOVE)
    }
    if not (judged := moves.get(settings.metric)):
        return []
    return [move for move in moves.values() if (move.after > move.before) != (judged.after > judged.before)]
