"""The keys that Hydra lists, with the defaults that the classes of settings give them."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from ablation.config.component import Component
from ablation.config.options import BY_NAME, ObjectiveOption, Option
from ablation.config.run import RunConfig, component_groups
from ablation.storage.schema import to_plain


def shipped_nodes() -> dict[str, dict[str, Any]]:
    """By the name under which a file in `conf/` lists it among its `defaults`."""
    groups = {each.name: keys for each in fields(RunConfig) if (keys := _defaults(each.type))}
    groups["objective"] = _option(ObjectiveOption) | groups["objective"]
    return {"shipped.keys": groups} | {_node_name(name): _option(option) for name, option in BY_NAME.items()}


def shipped_config(options: Mapping[str, str] | None = None, **changes: dict[str, Any]) -> RunConfig:
    """The default config with other `options`, such as {"kernel": "triton"}, and `changes` to its groups' keys.

    It needs neither Hydra nor pydantic, and so checks no type. It has no task.
    """
    listed = yaml.safe_load((_folder() / "config.yaml").read_text())["defaults"]
    chosen = {group: name for entry in listed if isinstance(entry, dict) for group, name in entry.items()}
    plain = {group: option_keys(group, name) for group, name in (chosen | dict(options or {})).items()}
    plain |= {"task": {"_target_": ""}, "objective": _option(ObjectiveOption) | plain["objective"], "runtime": {}}
    for group in component_groups():
        plain[group]["name"] = (options or {}).get(group, chosen[group])
    return _built(RunConfig, {group: keys | changes.get(group, {}) for group, keys in plain.items()} | {"seed": 0})


def _built(kind: Any, value: Any) -> Any:
    if not is_dataclass(kind) or not isinstance(kind, type):
        return tuple(value) if isinstance(value, list) else value
    keys = kind.fields_of_stored(value) if issubclass(kind, Component) else value
    return kind(**{each.name: _built(each.type, keys[each.name]) for each in fields(kind) if each.name in keys})


def option_keys(group: str, name: str) -> dict[str, Any]:
    """What a shipped option's file sets or inherits, for callers without Hydra. Interpolations stay as they are."""
    keys = yaml.safe_load((_folder() / group / f"{name}.yaml").read_text()) or {}
    inherited = _option(option) if (option := BY_NAME.get(f"{group}/{name}")) else {}
    for parent in keys.pop("defaults", ()):
        inherited |= option_keys(group, parent) if parent in option_names(group) else {}
    return inherited | keys


def option_names(group: str) -> list[str]:
    return sorted(path.stem for path in (_folder() / group).glob("*.yaml"))


def _folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def _node_name(name: str) -> str:
    return f"shipped.{name.replace('/', '.')}"


def _option(option: type[Option]) -> dict[str, Any]:
    return {"_target_": option.target} | _defaults(option)


def _defaults(kind: Any) -> dict[str, Any]:
    listed = (each for each in (fields(kind) if is_dataclass(kind) else ()) if each.metadata.get("listed", True))
    values = {each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in listed}
    return {key: to_plain(value) for key, value in values.items() if value is not MISSING}
