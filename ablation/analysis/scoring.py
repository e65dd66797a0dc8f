"""What a study's results say of how they were scored."""

from collections import Counter
from collections.abc import Iterable

from ablation.study.record.runs import Run
from ablation.study.record.scoring_rule import base_rule, first_rule
from ablation.study.record.study import Study


def rule_of(study: Study, run: Run) -> str | None:
    """None if it was not scored, or if that is not known."""
    if run.result.status != "completed":
        return None
    return run.result.scoring_rule or first_rule(study.plan.config.verifier, run.result.library_versions)


def rules_in(study: Study) -> Counter[str]:
    """How many results each rule scored, the base model's included."""
    rules = [*(rule_of(study, run) for run in study.runs), base_rule(study)]
    return Counter(filter(None, rules))


def graded_scores(study: Study) -> list[float]:
    """Numbers other than 0 and 1 that the verifier has returned."""
    found = {score for run in study.runs for score in run.result.graded_scores}
    return sorted(found.union(study.base.evaluation.graded_scores if study.base else ()))


def never_had_contrast(runs: Iterable[Run]) -> bool:
    """Whether these runs trained, and yet the reward was the same throughout each of their groups."""
    rates = [run.result.contrast_rate for run in runs if run.result.status == "completed" and run.result.steps]
    return bool(rates) and all(rate == 0 for rate in rates)
