"""Tunes each arm by its dev success, with the rule of `race.py`. No held-out result is read here."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ablation.analysis.race import Race, RaceRound, Scores, Values
from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.records import mean_or_none
from ablation.storage.schema import from_plain, to_plain
from ablation.study.record.plan import Plan
from ablation.study.record.runs import Run
from ablation.study.record.study import Study
from ablation.study.record.waves import (
    DUEL_SEEDS,
    Addition,
    Arm,
    Candidate,
    TunedChoice,
    TuningRun,
    tuning_seeds,
    tuning_wave,
)


@dataclass(frozen=True, kw_only=True)
class CandidateResult:
    arm: str
    candidate: str  # its overrides
    values: dict[str, Any]  # by tuned key
    seed_success: tuple[float, ...]  # on dev, of its whole runs; a diverged one scores 0, and a failed one is absent
    dev_success: float | None
    chosen: bool
    short_seed_success: tuple[float, ...] = ()  # the same of its short runs
    short_success: float | None = None
    beyond_grid: bool = False


def candidate_results(study: Study, arm: Arm) -> list[CandidateResult]:
    """None for a stage-1 arm, which takes the choice of stage 2's baseline."""
    runs, choice, results = study.tuning_runs_of(arm), study.plan.choices.get(arm.key), []
    short, whole = _scores(runs, is_short=True), _scores(runs, is_short=False)
    for index, candidate in enumerate(arm.candidates if runs else ()):
        early, late = (tuple(score for score in own.get(index, ()) if score is not None) for own in (short, whole))
        results.append(
            CandidateResult(
                arm=arm.name,
                candidate=" ".join(candidate.overrides),
                values=candidate.values,
                seed_success=late,
                dev_success=mean_or_none(late),
                chosen=choice is not None and choice.candidate == index,
                short_seed_success=early,
                short_success=mean_or_none(early),
                beyond_grid=candidate.is_beyond,
            )
        )
    return results


def due_tuning(study: Study) -> Addition | None:
    """The next round of every arm that needs one. Choices wait for the last, so that the arms' looks start together."""
    plan, waiting = study.plan, study.plan.arms_in_tuning
    rounds = {arm.key: found for arm in waiting if (found := _next_round(study, arm))}
    trials: list[TuningRun] = []
    further: dict[str, tuple[Candidate, ...]] = {}
    for arm in (arm for arm in waiting if arm.key in rounds):
        trials += _trials(plan, arm, rounds[arm.key])
        if values := rounds[arm.key].beyond:
            takers = [arm, *(each for each in plan.stage(1) if each.candidates and arm is plan.stage(2)[0])]
            further |= {each.key: (_candidate(each, values),) for each in takers}
    if trials:
        trials.sort(key=lambda trial: trial.seed)
        return Addition(waves=(tuning_wave(trials),), candidates=further)
    choices = {}
    for arm in waiting:
        tuned = arm if arm.stage == 2 else plan.stage(2)[0]
        if tuned.key in plan.choices:
            choices[arm.key] = plan.choices[tuned.key]
        elif (last := rounds.get(tuned.key)) and last.chosen is not None:
            lost = sum(not _has_score(run) for run in study.tuning_runs_of(tuned))
            choices[arm.key] = TunedChoice(candidate=last.chosen, lost_runs=lost, capped=last.capped)
    return Addition(choices=choices) if choices else None


def _next_round(study: Study, arm: Arm) -> RaceRound | None:
    """None while any of its runs is unfinished, or if all of them have failed."""
    runs, settings = study.tuning_runs_of(arm), study.plan.config.study
    if any(run.result.status == "interrupted" for run in runs) or not any(run.result.is_final for run in runs):
        return None
    race = Race(
        candidates=[candidate.values for candidate in arm.candidates],
        short=_scores(runs, is_short=True),
        whole=_scores(runs, is_short=False),
        seeds=settings.tune_seeds,
        margin=settings.margin,
        left=study.plan.tuning_left(arm),
    )
    while (values := (found := race.next_round()).beyond) and not _can_take(arm, values):
        race = replace(race, barred=[*race.barred, values])
    return found


def _scores(runs: list[Run], *, is_short: bool) -> Scores:
    scores = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.job.seed):
        if run.job.is_short == is_short and run.job.candidate is not None:
            scores[run.job.candidate].append((run.result.dev_success or 0.0) if _has_score(run) else None)
    return dict(scores)


def _has_score(run: Run) -> bool:
    """A short run whose time ended before its first step has scored only the base model."""
    return run.result.diverged or (run.result.is_final and bool(run.result.steps or not run.job.is_short))


def _trials(plan: Plan, arm: Arm, found: RaceRound) -> list[TuningRun]:
    """Whole runs have seeds of their own, so that a lucky start is not counted twice."""
    count = plan.config.study.tune_seeds
    seeds = tuning_seeds(plan.seeds, count + DUEL_SEEDS)
    short = (TuningRun(arm=arm.name, candidate=each, seed=seeds[seed], is_short=True) for each, seed in found.short)
    return [*short, *(TuningRun(arm=arm.name, candidate=each, seed=seeds[count + seed]) for each, seed in found.whole)]


def _can_take(arm: Arm, values: Values) -> bool:
    """Only if they are valid, and no other key was worked out from them: no config file is read after planning."""
    with suppress(UsageError, KeyError):
        _candidate(arm, values)
        return all(_candidate(arm, each.values).config == each.config for each in _differing_in_numbers(arm, values))
    return False


def _candidate(arm: Arm, values: Values) -> Candidate:
    model = _differing_in_numbers(arm, values)[0]
    plain, overrides = to_plain(model.config), []
    for (key, value), override in zip(values.items(), model.overrides, strict=True):
        if value != model.values[key]:
            *parents, name = key.split(".")
            node = plain
            for parent in parents:
                node = node[parent]
            node[name], override = value, f"{override.partition('=')[0]}={value}"
        overrides.append(override)
    return Candidate(overrides=tuple(overrides), values=values, config=from_plain(RunConfig, plain), is_beyond=True)


def _differing_in_numbers(arm: Arm, values: Values) -> list[Candidate]:
    fixed = {key: value for key, value in values.items() if type(value) not in (int, float)}
    return [each for each in arm.candidates if all(each.values[key] == value for key, value in fixed.items())]


def edge_keys(results: list[CandidateResult]) -> dict[str, str]:
    """The numeric keys whose chosen value is the "lowest" or the "highest" of those tried."""
    edges = {}
    for key, value in (item for result in results if result.chosen for item in result.values.items()):
        tried = [result.values[key] for result in results]
        if all(type(each) in (int, float) for each in tried) and value in (min(tried), max(tried)):
            edges[key] = "lowest" if value == min(tried) else "highest"
    return edges
