"""Completes a composed config: each option's name, and for a user's own, its folder and the keys that it keeps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablation.config import Component
from ablation.config.run import component_groups
from ablation.errors import require
from ablation.schema import OWN_KEYS
from ablation.source import keywords_of

_SHIPPED = ("ablation", "ablation_kernels", "ablation_verifiers")


def with_own_options(plain: dict[str, Any], choices: dict[str, str], folders: Sequence[Path]) -> dict[str, Any]:
    plain = dict(plain)
    for group, kind in component_groups().items():
        require(isinstance(plain.get(group), dict) and choices.get(group), f"Choose an option for {group}.")
        part = _located(plain[group], folders) | {"name": choices[group]}
        plain[group] = part | _own_keys(part, kind)
    reward = plain["reward"]
    listed = reward.get("functions") or []
    reward["functions"] = [_function(entry, folders) for entry in (listed if isinstance(listed, list) else [listed])]
    return plain


def _function(entry: object, folders: Sequence[Path]) -> dict[str, Any]:
    part = entry if isinstance(entry, dict) else {"_target_": entry}
    require(
        isinstance(target := part.get("_target_"), str) and any(mark in target for mark in ".:"),
        f"Each of reward.functions is written module.name, or {{_target_:module.name,KEY:VALUE}}; not {entry!r}.",
    )
    return {"name": str(target).replace(":", ".").rpartition(".")[2]} | _located(part, folders)


def _located(part: dict[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    module = str(part.get("_target_")).replace(":", ".").partition(".")[0]
    searched = () if module in _SHIPPED else (*folders, Path.cwd())
    holders = (folder for folder in searched if (folder / f"{module}.py").is_file() or (folder / module).is_dir())
    return {"import_path": next(map(str, holders), None)} | part


def _own_keys(part: dict[str, Any], kind: type[Component]) -> dict[str, Any]:
    """A key that is set, and that the target has a parameter for, is the target's."""
    target, defaults = str(part.get("_target_")), kind.yielding_keys()
    is_set = [key for key, default in defaults.items() if part.get(key, default) not in (default, [], {})]
    if not is_set or target.partition(".")[0] in (*_SHIPPED, "torch"):
        return {}
    taken = keywords_of(target, [part["import_path"]] if part["import_path"] else []) or ()
    return {OWN_KEYS: [key for key in is_set if key in taken]}
