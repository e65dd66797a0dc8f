"""Finds a model in the hub's cache, so that loading it needs no network."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ablation.config import ModelConfig, pocket


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where the hub's cache holds a model and its weights, if `name` is a hub id and it does."""
    with suppress(ValueError):  # it is no id
        config = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str) and any(
            each.suffix in (".safetensors", ".bin") for each in Path(config).parent.iterdir()
        ):
            return Path(config).parent
    return None


def location(model: ModelConfig) -> str:
    """What to give `from_pretrained`: the folder of a commit that has been fetched, or else the model's name.

    Given an id, the hub's client goes online even with `local_files_only`, and waits where there is no network.
    """
    if pocket.is_pocket(model):
        return str(pocket.described_folder(model))
    cached = cached_folder(model.name, model.revision)
    return str(cached) if cached and cached.name == model.revision else model.name
