"""What a study's results say of how they were scored."""

from collections import Counter
from collections.abc import Iterable

from ablation.study.record.runs import Run
from ablation.study.record.study import Study


def rules_in(study: Study) -> Counter[str]:
    """How many results each rule scored, the base model's included."""
    rules = [run.result.scoring_rule for run in study.runs if run.result.status == "completed"]
    rules.append(study.base.scoring_rule if study.base else None)
    return Counter(filter(None, rules))


def rules_of(runs: Iterable[Run]) -> set[str]:
    return {run.result.scoring_rule for run in runs if run.result.scoring_rule}


def graded_scores(study: Study) -> list[float]:
    """Numbers other than 0 and 1 that the verifier has returned."""
    found = {score for run in study.runs for score in run.result.graded_scores}
    return sorted(found.union(study.base.evaluation.graded_scores if study.base else ()))


def never_had_contrast(runs: Iterable[Run]) -> bool:
    """Whether these runs trained, and yet the reward was the same throughout each of their groups."""
    rates = [run.result.contrast_rate for run in runs if run.result.status == "completed" and run.result.steps]
    return bool(rates) and all(rate == 0 for rate in rates)
