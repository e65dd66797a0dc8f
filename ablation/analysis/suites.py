"""Each arm on each named suite. Suites stand beside the primary held-out split, and decide no look."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from ablation.analysis.comparisons import Comparison, paired_scores, pairs_of
from ablation.analysis.verdicts import rule_on
from ablation.config import Metric
from ablation.stats.intervals import Interval
from ablation.study.record.runs import Run
from ablation.study.record.study import Study


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    """Success is that at the end of the runs, also under the curve metric."""

    suite: str
    stage: int
    arm: str
    items: int
    seeds: int
    success: float
    base_success: float
    difference: Interval | None = None  # from the baseline, on the seeds of the arm's own verdict
    confidence: float | None = None  # so that a stage's intervals on all the suites hold together at 95%
    verdict: str | None = None


def suite_results(
    study: Study, comparisons: Mapping[tuple[int, str], Comparison], foreign: Container[str]
) -> Iterator[SuiteResult]:
    suites, settings = study.base.evaluation.suites if study.base else {}, study.plan.config.study
    for name, base in suites.items():
        items = len(base.problem_scores())
        scores = partial(_scores, suite=name, items=items, metric=settings.metric, foreign=foreign)
        for arm in study.plan.arms:
            if not (own := list(filter(None, map(scores, study.runs_of(arm))))):
                continue
            result = SuiteResult(
                suite=name,
                stage=arm.stage,
                arm=arm.name,
                items=items,
                seeds=len(own),
                success=fmean(map(fmean, own)),
                base_success=base.success(settings.metric),
            )
            found = comparisons.get((arm.stage, arm.name))
            pairs = pairs_of(study, arm, found.seeds) if found and found.difference else []
            if found and pairs and all(scores(run) for pair in pairs for run in pair):
                confidence = 1 - (1 - found.confidence) / len(suites)
                ruling = rule_on(paired_scores(pairs, scores), confidence, settings.margin, found.repeated)
                # Whatever casts doubt on the runs holds for every set that they were scored on.
                is_sound = found.verdict and not (found.missing_seeds or found.unfair_seeds)
                word = ruling.word if is_sound else None
                result = replace(result, difference=ruling.difference, confidence=confidence, verdict=word)
            yield result


def _scores(run: Run, suite: str, items: int, metric: Metric, foreign: Container[str]) -> list[float] | None:
    if run.job.name in foreign:
        return None
    if run.result.diverged:
        return [0.0] * items
    evaluation = run.evaluation and run.evaluation.suites.get(suite)
    return evaluation.problem_scores(metric) if evaluation else None
