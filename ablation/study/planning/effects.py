"""Finds swept keys that cannot change how a model trains, so that nobody pays to compare an arm with itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ablation.config import RunConfig
from ablation.storage.schema import to_plain
from ablation.study.record.waves import Arm, baseline_of

_CLIPS = (
    "with objective.minibatches=1 and objective.iterations=1 every update is on policy, so every ratio is 1 and "
    "nothing is ever clipped. Add objective.iterations=2"
)
_NO_KL = "objective.beta is 0, so there is no KL term. Raise it"
_NO_TERM = "that term of the reward has the weight 0. Raise it"
_NO_ADAPTER = "model.lora.rank is 0, so there is no adapter. Raise it"
_OF_TERMS = {"format_pattern": "format", "overlong_share": "overlong", "random_chance": "random"}
_CAP = "this engine computes as the trainer does, so there is no gap to correct. It acts with rollout=vllm"
_FROZEN = "with optimizer.lr=0 the weights never move. Raise it"
_NOT_SETTINGS = ("name", "import_path")


def with_effects(arms: Sequence[Arm]) -> tuple[list[Arm], list[str]]:
    """Marks the stage-2 arms that must train as their baseline does. Also returns a warning for each idle key."""
    implementations = [arm.config for arm in arms if arm.stage == 1]
    opening = next((arm for arm in arms if arm.stage == 2), None)
    marked, warnings = [], []
    for arm in arms:
        if arm.stage == 2 and arm is not opening:
            baseline = baseline_of(arm, arms)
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
    first, *candidates = opening.configs if opening else [arms[0].config]
    if idle := {key: why for each in candidates for key, why in _changes(first, each, implementations).items() if why}:
        warnings.append(f"Among the tuned keys, {_sentences(idle)}")
    return marked, warnings


def warnings_of_added(arms: Sequence[Arm], since: int = 1) -> list[str]:
    """The warnings that arms brought with them in the addition numbered `since`, or in a later one."""
    earlier = [arm for arm in arms if arm.added < since]
    known = with_effects(earlier)[1]
    return [warning for warning in with_effects(arms)[1] if warning not in known]


def _changes(first: RunConfig, second: RunConfig, implementations: list[RunConfig]) -> dict[str, str | None]:
    """Each key in which two configs differ, and why that has no effect, if so."""
    settings = [dict(_settings(config)) for config in (first, second)]
    idle = [_idle(config, implementations, list(own)) for config, own in zip((first, second), settings, strict=True)]
    keys = [key for key in settings[0] | settings[1] if settings[0].get(key) != settings[1].get(key)]
    changes = {key: idle[0].get(key) and idle[1].get(key) for key in keys}
    return changes or {"its options": "they hold the baseline's settings. Change one of them"}


def _settings(config: RunConfig) -> Iterator[tuple[str, Any]]:
    objective = config.objective
    if objective.epsilon_high == objective.epsilon and objective.surrogate == "clipped":
        config = replace(config, objective=replace(objective, epsilon_high=None))
    trained = config.for_training().decoding
    sampling = replace(config.sampling, temperature=trained.temperature, max_tokens=trained.max_tokens)
    for group, part in replace(config, sampling=sampling).stage_settings(2).items():
        plain = to_plain(part)
        yield from ((f"{group}.{key}", value) for key, value in plain.items() if key not in _NOT_SETTINGS)


def _idle(config: RunConfig, implementations: list[RunConfig], keys: list[str]) -> dict[str, str]:
    """Nothing is known of an objective, an optimizer or a trainer of the user's own."""
    if config.optimizer.lr == 0 and config.optimizer.is_torchs:
        return dict.fromkeys(keys, _FROZEN)
    if not all(each.trainer.is_shipped for each in implementations):
        return {}
    is_exact = all(each.rollout.option.has_own_weights is False for each in implementations)
    idle = {"objective.importance_cap": _CAP} if is_exact else {}
    idle |= {f"reward.{key}": _NO_TERM for key, term in _OF_TERMS.items() if not getattr(config.reward, term)}
    idle |= {} if config.model.lora.rank else dict.fromkeys(("model.lora.alpha", "model.lora.targets"), _NO_ADAPTER)
    objective = config.objective
    if objective.is_shipped and not objective.beta:
        idle["objective.kl_form"] = _NO_KL
    if objective.is_shipped and objective.updates == 1 and objective.ratio_bounds[1] >= 1:
        ratios = ["epsilon", "epsilon_high"]
        ratios += [] if objective.ratio_level == "product" else ["ratio_level", "surrogate"]  # it sums the slopes
        idle |= {f"objective.{key}": _CLIPS for key in ratios}
    return idle


def _sentences(idle: dict[str, str]) -> str:
    by_cause = {why: [key for key in idle if idle[key] == why] for why in idle.values()}
    return " ".join(f"{' and '.join(keys)} can have no effect: {why}." for why, keys in by_cause.items())
