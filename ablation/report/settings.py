"""Says which settings an arm has, and in which it really differs from its baseline."""

import json
from typing import Any

from ablation.config import LORA, STAGE_GROUPS
from ablation.config.options import BY_NAME
from ablation.config.run import TRAINERS_OWN
from ablation.report.document import clipped
from ablation.storage.schema import to_plain
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study
from ablation.study.record.waves import Arm

_SHIPPED = ("ablation.", "ablation_", "torch.", *BY_NAME)
_IDENTITY = ("name", "_target_", "import_path")


def stage_settings(plan: Plan, arm: Arm) -> dict[str, dict[str, Any]]:
    """By group, as it trains: with what tuning chose, and with what TRL replaces."""
    config = plan.tuned_config(arm).as_run()
    stages = [arm.stage] if plan.stage(1) else STAGE_GROUPS  # without a stage 1, it has its own implementation
    return {group: to_plain(part) for stage in stages for group, part in config.stage_settings(stage).items()}


def differences(study: Study, arm: Arm) -> dict[str, list[str]]:
    """For each group that differs from the baseline's, the keys that do, as overrides.

    An option is named where it brings other code. Where it only sets keys, as dr_grpo does, those keys are.
    """
    plan, found = study.plan, {}
    usual = stage_settings(plan, study.baseline_of(arm))
    given = {override.lstrip("+").partition("=")[0] for override in arm.overrides}
    for group, own in stage_settings(plan, arm).items():
        is_other_code = own.get("_target_") != usual[group].get("_target_")
        before = flat(usual[group], f"{group}.")
        changed = {
            key: value
            for key, value in flat({name: own[name] for name in own if name not in _IDENTITY}, f"{group}.").items()
            if (key in before or key in given or not is_other_code) and before.get(key) != value
        }
        # TRL's own kernel, update and engine come with it.
        named = [f"{group}={own['name']}"] if is_other_code and own["name"] != TRAINERS_OWN else []
        if named or changed or is_other_code:
            found[group] = named + [written({key: value}) for key, value in changed.items()]
    return found


def fixed_groups(study: Study, arms: list[Arm]) -> list[str]:
    """What all of a stage's `arms` have in common, in words."""
    plan, stage, varied = study.plan, arms[0].stage, {group for arm in arms for group in differences(study, arm)}
    own = [group.replace(LORA, "adapter") for group in stage_settings(plan, arms[0]) if group not in varied]
    own = [group for group in own if group != "adapter" or plan.config.model.lora.rank]
    return ["model", "task", "evaluation", *(STAGE_GROUPS[2] if stage == 1 else ["implementation"]), *own]


def flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def written(settings: dict[str, Any]) -> str:
    """Classes are named only where they are the user's own: a shipped option's name says which it is."""
    kept = {key: _without_folders(value) for key, value in settings.items() if (key, value) != ("reward._target_", "")}
    shown = {
        key.removesuffix(".name"): value if key.endswith("name") else json.dumps(value, ensure_ascii=False)
        for key, value in kept.items()
        if not key.endswith("import_path") and not (key.endswith("_target_") and str(value).startswith(_SHIPPED))
    }
    return clipped(", ".join(f"{key}={value}" for key, value in shown.items()))


def _without_folders(value: Any) -> Any:
    """Of the reward's functions."""
    if isinstance(value, list):
        return [{k: v for k, v in e.items() if k != "import_path"} if isinstance(e, dict) else e for e in value]
    return value
