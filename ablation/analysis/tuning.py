"""Chooses each arm's candidate by its dev success. No held-out result is read here."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ablation.study.record.study import Study
from ablation.study.record.waves import Arm, TunedChoice


@dataclass(frozen=True, kw_only=True)
class CandidateResult:
    arm: str
    candidate: str  # its overrides
    values: dict[str, Any]  # by tuned key
    seed_success: tuple[float, ...]  # on dev; a run that diverged scores 0, and one that failed is absent
    dev_success: float | None
    chosen: bool


def candidate_results(study: Study, arm: Arm) -> list[CandidateResult]:
    """None for a stage-1 arm, which takes the choice of stage 2's baseline."""
    runs, choice, results = study.tuning_runs_of(arm), study.plan.choices.get(arm.key), []
    for index, candidate in enumerate(arm.candidates if runs else ()):
        own = [run.result for run in runs if run.job.candidate == index and run.result.is_final]
        successes = tuple(result.dev_success or 0.0 for result in own)
        results.append(
            CandidateResult(
                arm=arm.name,
                candidate=" ".join(candidate.overrides),
                values=candidate.values,
                seed_success=successes,
                dev_success=fmean(successes) if successes else None,
                chosen=choice is not None and choice.candidate == index,
            )
        )
    return results


def due_choices(study: Study) -> dict[str, TunedChoice]:
    """By `Arm.key`, for the arms whose tuning runs have all ended. Of equal candidates, the first wins."""
    plan, choices = study.plan, {}
    for arm in (arm for arm in plan.arms if arm.candidates and arm.key not in plan.choices):
        tuned = arm if arm.stage == 2 else plan.stage(2)[0]
        results = [run.result for run in study.tuning_runs_of(tuned)]
        successes = [candidate.dev_success for candidate in candidate_results(study, tuned)]
        known = [success for success in successes if success is not None]
        if tuned.key in plan.choices:
            choices[arm.key] = plan.choices[tuned.key]
        elif known and not any(result.status == "interrupted" for result in results):
            lost = sum(not result.is_final for result in results)
            choices[arm.key] = TunedChoice(candidate=successes.index(max(known)), lost_runs=lost)
    return choices


def edge_keys(results: list[CandidateResult]) -> dict[str, str]:
    """The numeric keys whose chosen value is the "lowest" or the "highest" of those tried."""
    edges = {}
    for key, value in (item for result in results if result.chosen for item in result.values.items()):
        tried = [result.values[key] for result in results]
        if all(type(each) in (int, float) for each in tried) and value in (min(tried), max(tried)):
            edges[key] = "lowest" if value == min(tried) else "highest"
    return edges
