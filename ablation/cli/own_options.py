"""Completes a composed config: each option's name, and for a user's own, its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ablation.config import Component
from ablation.config.run import component_groups
from ablation.errors import UsageError, require
from ablation.host.source import parameters_of
from ablation.storage.schema import to_plain

_SHIPPED = ("ablation", "ablation_kernels", "ablation_verifiers")
_GIVEN_COLUMNS = ("reward", "verifier")  # their `**` is there for a row's columns


def with_own_options(
    plain: dict[str, Any], choices: dict[str, str], folders: Sequence[Path], overrides: Sequence[str]
) -> dict[str, Any]:
    plain = dict(plain)
    for group, kind in component_groups().items():
        require(isinstance(plain.get(group), dict) and choices.get(group), f"Choose an option for {group}.")
        part, option = _located(plain[group], folders), choices[group]
        if shared := _shared_keys(group, part, kind, _declared(group, option, folders, overrides)):
            raise UsageError(
                f"{group}={option} sets {', '.join(f'{group}.{key}' for key in shared)}, which every {group} option "
                f"has, and which {part['_target_']} could take as its own argument too. If it is yours, rename it in "
                "your code and its YAML file. If you mean the group's key, leave the target no parameter of that "
                "name, and no **keys."
            )
        plain[group] = part | {"name": option}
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


def _shared_keys(group: str, part: dict[str, Any], kind: type[Component], declared: set[str]) -> list[str]:
    """Those of the group's keys that are set, and that a user's target could take too."""
    target, defaults = str(part.get("_target_", "")), to_plain(kind(target=""))
    changed = {key for key, default in defaults.items() if part.get(key, default) not in (default, [], {})}
    keys = (changed | declared & defaults.keys()) - {"_target_", "import_path", "lr"}  # an optimizer is handed `lr`
    if not keys or target.partition(".")[0] in (*_SHIPPED, "torch"):
        return []
    taken = set(parameters_of(target, [part["import_path"]] if part["import_path"] else []) or ())
    takes_any = "**" in taken and group not in _GIVEN_COLUMNS
    return sorted(keys & (taken | declared if takes_any else taken))


def _declared(group: str, option: str, folders: Sequence[Path], overrides: Sequence[str]) -> set[str]:
    """The keys that a user's option brings itself: in its file, or added with +."""
    added = (each.lstrip("+").partition("=")[0] for each in overrides if each.startswith("+"))
    keys = {key.removeprefix(f"{group}.") for key in added if key.startswith(f"{group}.")}
    for path in (folder / group / f"{option}.yaml" for folder in folders):
        if path.is_file() and isinstance(own := yaml.safe_load(path.read_bytes()), dict):
            keys.update(own[group] if isinstance(own.get(group), dict) else own)
    return keys
