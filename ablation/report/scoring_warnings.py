"""Warnings about how a study was scored. The terminal shows them too, so this loads nothing heavy."""

from collections.abc import Sequence

from ablation.analysis.scoring import graded_scores, never_had_contrast, rules_in
from ablation.report.text import counted, listed
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_NO_CONTRAST = "had rewards that differed, so the reward never told better completions from worse."


def scoring_warnings(study: Study) -> list[str]:
    found = [graded_warning(scores)] if (scores := graded_scores(study)) else []
    if len(rules := rules_in(study)) > 1:
        counts = "; ".join(f"{counted(count, 'result')} by {rule}" for rule, count in rules.items())
        found.append(
            f"Warning: the verifier's code changed with an upgrade during this study, so its results were scored by "
            f"different rules ({counts}). Gains over the base model and tuning choices may mix them, and no verdict "
            "rests on a seed whose two runs do."
        )
    if flat := _without_contrast(study, study.plan.arms):
        found.append(
            f"Warning: no group of {flat} {_NO_CONTRAST} If pass_rate in steps.jsonl lies between 0 "
            "and 1, check the reward. Otherwise the problems may be too hard or too easy, which "
            "`ablate contrast` shows."
        )
    return found


def scoring_caveats(study: Study) -> list[str]:
    """The short form, which stands beside each verdict."""
    found = {
        "The verifier returned numbers other than 0 and 1, so this may not measure right answers.": graded_scores(
            study
        ),
        "The study's results were not all scored by the same rule.": len(rules_in(study)) > 1,
    }
    return [caveat for caveat, applies in found.items() if applies]


def contrast_caveats(study: Study, *arms: Arm) -> list[str]:
    return [f"No group of {flat} {_NO_CONTRAST}"] if (flat := _without_contrast(study, arms)) else []


def _without_contrast(study: Study, arms: Sequence[Arm]) -> str | None:
    """Names those of `arms` that never had any."""
    if not (names := dict.fromkeys(arm.name for arm in arms if never_had_contrast(study.runs_of(arm)))):
        return None
    return "the run" if study.plan.single else listed(names)


def graded_warning(scores: Sequence[float]) -> str:
    examples = " and ".join(dict.fromkeys(f"{score:g}" for score in (min(scores), max(scores))))
    return (
        f"Warning: the verifier returned numbers other than 0 and 1, such as {examples}. Every score of 1 or more "
        "counts as a right answer, so if a wrong one can earn that, success is overstated. "
        "Make it return 1 for a right answer and 0 for any other, and give partial credit with reward.functions."
    )
