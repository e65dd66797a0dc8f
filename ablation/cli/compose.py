"""Turns command-line overrides into a frozen `RunConfig`."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf

from ablation.config import Component, RunConfig
from ablation.schema import from_plain

_COMPONENTS = [field.name for field in fields(RunConfig) if issubclass(cast(type, field.type), Component)]


def compose_config(overrides: Sequence[str], config_dir: str | None = None) -> RunConfig:
    """Compose one run's config. `config_dir` holds a user's own options."""
    folders = [Path(config_dir).resolve()] if config_dir else []
    search = [f"hydra.searchpath=['file://{folder}']" for folder in folders]
    with initialize_config_module("ablation.conf", version_base="1.3"):
        composed = compose("config", [*overrides, *search], return_hydra_config=True)
    return freeze(composed, folders)


def freeze(composed: DictConfig, folders: Sequence[Path]) -> RunConfig:
    """Resolve and validate a composed config, which must still have its `hydra` node."""
    own_keys = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    plain = cast(dict[str, Any], OmegaConf.to_container(own_keys, resolve=True, throw_on_missing=True))
    for group in _COMPONENTS:
        plain[group]["name"] = composed.hydra.runtime.choices[group]
        plain[group].setdefault("import_path", _module_folder(str(plain[group].get("_target_")), folders))
    return from_plain(RunConfig, plain)


def _module_folder(target: str, folders: Sequence[Path]) -> str | None:
    module = target.partition(".")[0]
    if module in ("ablation", "ablation_kernels", "ablation_verifiers"):
        return None
    for folder in (*folders, Path.cwd()):
        if (folder / f"{module}.py").is_file() or (folder / module).is_dir():
            return str(folder)
    return None
