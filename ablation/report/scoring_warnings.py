"""Warnings about how a study was scored. The terminal shows them too, so this loads nothing heavy."""

from collections.abc import Sequence

from ablation.analysis.scoring import graded_scores, never_had_contrast, rules_in
from ablation.report.text import counted, listed
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_NO_CONTRAST = "had rewards that differed, so the reward never told better completions from worse."


def scoring_warnings(study: Study) -> list[str]:
    found = []
    if scores := graded_scores(study):
        found.append(
            f"The verifier returned numbers other than 0 and 1, such as {scores[-1]:g}, and every score of 1 or more "
            "was counted as right. So the figures here may not measure success, and no arm has a verdict."
        )
    if len(rules := rules_in(study)) > 1:
        counts = "; ".join(f"{counted(count, 'result')} by {rule}" for rule, count in rules.items())
        found.append(
            f"The scoring rule changed with an upgrade during this study ({counts}). No verdict, and no gain over the "
            "base model, sets one rule against another. Tables and figures of success show the results of every rule."
        )
    if flat := _without_contrast(study, study.plan.arms):
        found.append(
            f"Warning: no group of {flat} {_NO_CONTRAST} If pass_rate in steps.jsonl lies between 0 "
            "and 1, check the reward. Otherwise the problems may be too hard or too easy, which "
            "`ablate contrast` shows."
        )
    return found


def contrast_caveats(study: Study, *arms: Arm) -> list[str]:
    return [f"No group of {flat} {_NO_CONTRAST}"] if (flat := _without_contrast(study, arms)) else []


def _without_contrast(study: Study, arms: Sequence[Arm]) -> str | None:
    """Names those of `arms` that never had any."""
    if not (names := dict.fromkeys(arm.name for arm in arms if never_had_contrast(study.runs_of(arm)))):
        return None
    return "the run" if study.plan.single else listed(names)
