"""Finds swept keys that cannot change how a model trains, so that nobody pays to compare an arm with itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ablation.config import STAGE_GROUPS, RunConfig
from ablation.schema import to_plain
from ablation.study.record.waves import Arm
from ablation.training.support import NATIVE_TRAINER, STOCK_OBJECTIVE, TRL_TRAINER, has_exact_engine

_CLIPS = "with objective.iterations=1 every update is on policy, so nothing is ever clipped. Add objective.iterations=2"
_CAP = "this engine computes as the trainer does, so there is no gap to correct. It acts with rollout=vllm"
_FROZEN = "with optimizer.lr=0 the weights never move. Raise it"
_SHIPPED_OPTIMIZERS = "torch.optim."
_NOT_SETTINGS = ("name", "import_path")


def with_effects(arms: Sequence[Arm]) -> tuple[list[Arm], list[str]]:
    """Marks the stage-2 arms that must train as their baseline does. Also returns a warning for each idle key."""
    implementations = [arm.config for arm in arms if arm.stage == 1]
    baseline = next((arm for arm in arms if arm.stage == 2), None)
    marked, warnings = [], []
    for arm in arms:
        if baseline and arm.stage == 2 and arm is not baseline:
            # Tuning may give two arms any pair of their candidates, so only like candidates prove an arm empty.
            pairs = list(zip(baseline.configs, arm.configs, strict=False))
            changed = {key: why for pair in pairs for key, why in _changes(*pair, implementations).items() if why}
            is_empty = len(arm.configs) == len(baseline.configs) and all(
                all(_changes(*pair, implementations).values()) for pair in pairs
            )
            if said := _sentences(changed):
                arm = replace(arm, no_effect=said) if is_empty else arm
                outcome = f"It would train as '{baseline.name}' does, and gets no verdict." if is_empty else ""
                warnings.append(f"In the arm '{arm.name}', {said} {outcome}".rstrip())
        marked.append(arm)
    first, *candidates = baseline.configs if baseline else [arms[0].config]
    if idle := {key: why for each in candidates for key, why in _changes(first, each, implementations).items() if why}:
        warnings.append(f"Among the tuned keys, {_sentences(idle)}")
    return marked, warnings


def _changes(first: RunConfig, second: RunConfig, implementations: list[RunConfig]) -> dict[str, str | None]:
    """Each key in which two configs differ, and why that has no effect, if so."""
    settings = [dict(_settings(config)) for config in (first, second)]
    idle = [_idle(config, implementations, list(own)) for config, own in zip((first, second), settings, strict=True)]
    keys = [key for key in settings[0] | settings[1] if settings[0].get(key) != settings[1].get(key)]
    changes = {key: idle[0].get(key) and idle[1].get(key) for key in keys}
    return changes or {"its options": "they hold the baseline's settings. Change one of them"}


def _settings(config: RunConfig) -> Iterator[tuple[str, Any]]:
    objective = config.objective
    if objective.epsilon_high == objective.epsilon:
        config = replace(config, objective=replace(objective, epsilon_high=None))
    for group in STAGE_GROUPS[2]:
        plain = to_plain(getattr(config, group))
        yield from ((f"{group}.{key}", value) for key, value in plain.items() if key not in _NOT_SETTINGS)


def _idle(config: RunConfig, implementations: list[RunConfig], keys: list[str]) -> dict[str, str]:
    """Nothing is known of an objective, an optimizer or a trainer of the user's own."""
    if config.optimizer.lr == 0 and config.optimizer.target.startswith(_SHIPPED_OPTIMIZERS):
        return dict.fromkeys(keys, _FROZEN)
    if any(each.trainer.target not in (NATIVE_TRAINER, TRL_TRAINER) for each in implementations):
        return {}
    idle = {"objective.importance_cap": _CAP} if all(map(has_exact_engine, implementations)) else {}
    if config.objective.target == STOCK_OBJECTIVE and config.objective.iterations == 1:
        idle |= {"objective.epsilon": _CLIPS, "objective.epsilon_high": _CLIPS}
    return idle


def _sentences(idle: dict[str, str]) -> str:
    by_cause = {why: [key for key in idle if idle[key] == why] for why in idle.values()}
    return " ".join(f"{' and '.join(keys)} can have no effect: {why}." for why, keys in by_cause.items())
