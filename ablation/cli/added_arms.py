"""Composes arms for a study that is already frozen.

Config files may have changed since, so only what an arm's own overrides do is taken from them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ablation.cli.arms import choices_of, crossed, last_of_each_key, stage_of, tuned_arm
from ablation.cli.compose import compose_config, parse_overrides
from ablation.config import LORA, STAGE_GROUPS, RunConfig
from ablation.errors import require
from ablation.storage.schema import from_plain, to_plain
from ablation.study.record.plan import Plan
from ablation.study.record.waves import Arm


def read_added_arms(plan: Plan, overrides: Sequence[str], config_dir: str | None) -> list[Arm]:
    """Keys cross as in a sweep, and each arm is its stage's baseline with those keys changed."""
    if not config_dir and plan.config_dir and Path(plan.config_dir).is_dir():
        config_dir = plan.config_dir
    parsed = last_of_each_key(overrides)
    stages = {override.key_or_group: stage_of(override.key_or_group) for override in parsed}
    for key, stage in stages.items():
        require(
            stage,
            f"extend cannot change {key}: runs from before and after would not compare. It takes budget.hours, and "
            f"for a new arm the keys of {', '.join([*STAGE_GROUPS[1], *STAGE_GROUPS[2], LORA])}.",
        )
    require(
        len(set(stages.values())) == 1, f"{' and '.join(stages)} are not of one stage. Add one stage's arms at a time."
    )
    stage = int(next(iter(stages.values())) or 0)
    lists = [choices_of(each, config_dir) if each.is_sweep_override() else [str(each.input_line)] for each in parsed]
    # A study that varied stage 1 alone has no baseline for stage 2 yet.
    missing = [] if plan.stage(stage) else [Arm(stage=stage, name="baseline", overrides=(), config=plan.config)]
    baseline = (plan.stage(stage) or missing)[0]
    shared = [
        *plan.overrides,
        *(line for number in STAGE_GROUPS for arm in plan.stage(number)[:1] for line in arm.overrides),
    ]
    settings = [candidate.overrides for candidate in baseline.candidates]
    shared += settings[0] if settings else ()
    change = changer(baseline.config, shared, config_dir)

    def compose(own: Sequence[str], setting: Sequence[str] = ()) -> RunConfig:
        return change([*own, *setting])

    arms = [
        tuned_arm(Arm(stage=stage, name=name, overrides=own, config=compose(own)), settings, partial(compose, own))
        for name, own in crossed(lists, len(plan.seeds)).items()
    ]
    return missing + arms


def changer(frozen: RunConfig, shared: Sequence[str], config_dir: str | None) -> Callable[[Sequence[str]], RunConfig]:
    """Applies further overrides to `frozen`, which the overrides `shared` once made."""
    usual = _composed(shared, config_dir)

    def change(own: Sequence[str]) -> RunConfig:
        keys = {override.key_or_group for override in parse_overrides(own)}
        return from_plain(RunConfig, _carried(to_plain(frozen), usual, _composed([*shared, *own], config_dir), keys))

    return change


def _composed(overrides: Sequence[str], config_dir: str | None) -> dict[str, Any]:
    return to_plain(compose_config([str(override.input_line) for override in last_of_each_key(overrides)], config_dir))


def _carried(frozen: Any, before: Any, after: Any, named: set[str], key: str = "") -> Any:
    """`frozen` with what changed from `before` to `after`, and with the `named` values of `after`."""
    if not all(isinstance(node, dict) for node in (frozen, before, after)):
        return after if before != after or key in named else frozen
    carried = {name: value for name, value in frozen.items() if name in after or name not in before}
    for name, value in after.items():
        inner = f"{key}.{name}" if key else name
        if name in frozen and name in before:
            carried[name] = _carried(frozen[name], before[name], value, named, inner)
        elif name not in before or before[name] != value or inner in named:
            carried[name] = value
    return carried
