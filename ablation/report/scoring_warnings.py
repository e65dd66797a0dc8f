"""Warnings about how a study was scored. The terminal shows them too, so this loads nothing heavy."""

from collections.abc import Sequence

from ablation.analysis.scoring import graded_scores, never_had_contrast, rules_in
from ablation.report.text import counted, listed
from ablation.study.record.results import RunResult
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_NO_CONTRAST = "had rewards that differed, so the reward never told better completions from worse."
_ADVICE = (
    "If pass_rate in steps.jsonl lies between 0 and 1, check the reward, which `ablate plan` tries on a right and a "
    "wrong completion. Otherwise the problems may be too hard or too easy, which `ablate contrast` shows."
)
FIRST_STEPS = 3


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
    flat = _without_contrast(study, study.plan.arms)
    idle = [f"no group of {flat} {_NO_CONTRAST}"] if flat else []
    if idle := idle + _constant_terms(study):
        first, *others = idle
        found.append(" ".join([f"Warning: {first}", *(each[0].upper() + each[1:] for each in others), _ADVICE]))
    return found


def constant_terms(result: RunResult) -> dict[str, float | None]:
    """Those that have had their chance to vary."""
    return result.constant_terms if result.steps >= FIRST_STEPS or result.status == "completed" else {}


def early_warning(term: str, run: str, result: RunResult) -> str:
    where = f"the first {counted(result.steps, 'step')} of {run}"
    return f"Warning: {_never_varied(term, [result.constant_terms[term]], where)} {_ADVICE}"


def _constant_terms(study: Study) -> list[str]:
    """A sentence for each term, however many runs it was constant in."""
    by_term: dict[str, list[RunResult]] = {}
    for run in study.runs:
        for term in constant_terms(run.result):
            by_term.setdefault(term, []).append(run.result)
    sentences = []
    for term, results in by_term.items():
        runs = f"{counted(len(results), 'run')} of {listed(dict.fromkeys(result.arm for result in results))}"
        values = [result.constant_terms[term] for result in results]
        sentences.append(_never_varied(term, values, study.plan.called(runs)))
    return sentences


def _never_varied(term: str, values: Sequence[float | None], where: str) -> str:
    value = " or ".join(dict.fromkeys("None" if each is None else f"{each:g}" for each in values))
    return f"the reward's term {term} never varied in {where}: it was {value} for every completion."


def contrast_caveats(study: Study, *arms: Arm) -> list[str]:
    return [f"No group of {flat} {_NO_CONTRAST}"] if (flat := _without_contrast(study, arms)) else []


def _without_contrast(study: Study, arms: Sequence[Arm]) -> str | None:
    """Names those of `arms` that never had any."""
    if not (names := dict.fromkeys(arm.name for arm in arms if never_had_contrast(study.runs_of(arm)))):
        return None
    return study.plan.called(listed(names))
