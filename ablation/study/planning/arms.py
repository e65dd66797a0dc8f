"""What can be known of arms before they run: whether they are sound, and which options the gate must see."""

from collections.abc import Sequence
from dataclasses import fields, replace
from importlib.util import find_spec

from ablation.config import STAGE_GROUPS, RunConfig
from ablation.config.study import StudyConfig
from ablation.errors import require, suggest
from ablation.gate.results import SHARDING
from ablation.storage.schema import digest
from ablation.study.record.waves import Arm


def check_arm(arm: Arm, first: RunConfig) -> None:
    """`first` is the config of the study's first arm."""
    if arm.stage == 2:
        first = replace(first, model=replace(first.model, lora=arm.config.model.lora))
    for group in (field.name for field in fields(RunConfig) if field.name not in STAGE_GROUPS[arm.stage]):
        require(
            getattr(arm.config, group) == getattr(first, group),
            f"The arm '{arm.name}' changes {group}, and stage {arm.stage} may vary only "
            f"{', '.join(first.stage_settings(arm.stage))}. Sweep a frozen key on the command line, as in model=a,b.",
        )
    for part in (part for config in arm.configs for _, part in config.components()):
        module = part.target.partition(":")[0].partition(".")[0]
        if not (part.import_path or (module.isidentifier() and find_spec(module))):
            part.resolve()  # explains; what is missing inside a module that exists is found by the first job


def identity(arm: Arm) -> str:
    """Equal for arms that would train alike."""
    return digest([config.as_run() for config in arm.configs])


def with_baselines(arms: Sequence[Arm], settings: StudyConfig) -> tuple[list[Arm], list[str]]:
    """Gives each arm the baseline that `study.against` names. Also returns a warning for each pair that is gone."""
    names, warnings = {arm.name for arm in arms}, []
    pairs = dict(settings.against) if isinstance(settings.against, dict) else {}
    for name, rival in list(pairs.items()):
        for absent in sorted({name, rival} - names):
            is_declared = absent in settings.stage1 or absent in settings.stage2  # and then replaced or left out
            require(is_declared, f"study.against names '{absent}', which is no arm. {suggest(absent, names)}")
            if pairs.pop(name, None):
                warnings.append(f"study.against has no effect on '{name}', because this study has no arm '{absent}'.")
    paired = []
    for index, arm in enumerate(arms):
        earlier = [other.name for other in arms[:index] if other.stage == arm.stage]
        against = earlier[-1] if earlier and settings.against == "previous" else pairs.get(arm.name)
        paired.append(replace(arm, against=against) if against in earlier else arm)
    for name, rival in pairs.items():
        require(
            any((arm.name, arm.against) == (name, rival) for arm in paired),
            f"study.against compares '{name}' with '{rival}', which must come before it in the same stage.",
        )
    return paired, warnings


def with_gates(arms: Sequence[Arm], device: str) -> list[Arm]:
    """Name the options that each stage-1 arm uses. Arms that share an option share its gate job."""
    variants: dict[str, list[object]] = {}
    engines = {digest(arm.config.rollout) for arm in arms if arm.config.runtime.is_sharded and arm.config.vllm}
    require(
        len(engines) < 2,
        "Under runtime.sharding=fsdp the arms are timed in one process for each device, which has room for one vLLM "
        "engine. Compare vLLM's settings in separate studies.",
    )

    def option(config: RunConfig, group: str) -> str:
        # Of all options, only an update and an engine run the sharded layers.
        part = (config.update, config.rollout) if group == SHARDING else getattr(config, group)
        name = config.runtime.sharding if group == SHARDING else getattr(config, group).name
        seen = variants.setdefault(label := f"{group}={name}", [])
        if part not in seen:
            seen.append(part)
        index = seen.index(part)
        return f"{label} ({index + 1})" if index else label

    def gated(arm: Arm) -> Arm:
        gates = tuple(option(arm.config, group) for group in _gated_groups(arm.config))
        return replace(arm, gates=gates, interpreted=not arm.config.can_be_timed(device))

    return [gated(arm) if arm.stage == 1 else arm for arm in arms]


def with_own_gate(arm: Arm, winner: Arm, gated: Sequence[RunConfig]) -> Arm:
    """An added stage-2 arm has the winner's update gated again, if it asks more of it than the `gated` configs did."""
    seen = list(map(_demands, gated))
    asked = (demand for config in arm.configs for demand in _demands(config).items())
    if all(size <= max(each.get(name, 0) for each in seen) for name, size in asked):
        return arm
    options = (option for option in winner.gates if option.startswith(("update=", "trainer=")))
    return replace(arm, gates=tuple(f"{option} for {arm.name}" for option in options))


def _demands(config: RunConfig) -> dict[str, int]:
    """What the gate takes from the runs that an update will serve."""
    objective, sampling = config.objective, config.sampling
    return {
        config.model.lora.layout: True,
        "entropy": objective.entropy_bonus > 0,
        "whole rows": objective.ratio_level != "token",
        "tokens": config.for_training().decoding.max_tokens,
        "group": sampling.group_size,
        "rows": sampling.group_size * sampling.prompts_per_step,
    }


def _gated_groups(config: RunConfig) -> tuple[str, ...]:
    if config.trainer.option.has_own_parts:
        return ("trainer", "rollout") if config.vllm else ("trainer",)
    own_trainer = () if config.trainer.option.is_native else ("trainer",)
    return ("kernel", "update", "rollout", *own_trainer, *((SHARDING,) if config.runtime.is_sharded else ()))
