"""Each arm on each named suite. Suites stand beside the primary held-out split, and decide no look."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from ablation.analysis.comparisons import Comparison
from ablation.analysis.verdicts import rule
from ablation.stats.intervals import Interval
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm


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
        tables = {arm.key: _by_seed(study, arm, name, items, foreign) for arm in study.plan.arms}
        for arm in (arm for arm in study.plan.arms if tables[arm.key]):
            own, usual = tables[arm.key], tables[study.baseline_of(arm).key]
            result = SuiteResult(
                suite=name,
                stage=arm.stage,
                arm=arm.name,
                items=items,
                seeds=len(own),
                success=fmean(map(fmean, own.values())),
                base_success=base.success(settings.metric),
            )
            found = comparisons.get((arm.stage, arm.name))
            if found and found.difference and all(seed in own and seed in usual for seed in found.seeds):
                confidence = 1 - (1 - found.confidence) / len(suites)
                sides = ([table[seed] for seed in found.seeds] for table in (usual, own))
                lost = [study.runs_of(side) for side in (study.baseline_of(arm), arm)]
                first, second = ({run.job.seed for run in runs if run.result.diverged} for runs in lost)
                diverged = [(seed in first, seed in second) for seed in found.seeds]
                ruling = rule(next(sides), next(sides), confidence, settings.margin, diverged, found.repeated)
                # Whatever casts doubt on the runs holds for every set that they were scored on.
                is_sound = found.verdict and not (found.missing_seeds or found.unfair_seeds)
                word = ruling.word if is_sound else None
                result = replace(result, difference=ruling.difference, confidence=confidence, verdict=word)
            yield result


def _by_seed(study: Study, arm: Arm, suite: str, items: int, foreign: Container[str]) -> dict[int, list[float]]:
    table = {}
    for run in (run for run in study.runs_of(arm) if run.job.name not in foreign):
        if run.result.diverged:
            table[run.job.seed] = [0.0] * items
        elif run.evaluation and suite in run.evaluation.suites:
            table[run.job.seed] = run.evaluation.suites[suite].problem_scores(study.plan.config.study.metric)
    return table
