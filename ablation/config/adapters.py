"""Follows a folder that holds a LoRA adapter to the model under it, without torch."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ablation.config.run import ModelConfig
from ablation.errors import UsageError, require

_SETTINGS = "adapter_config.json"
_MAX_ADAPTERS = 8


class Stack(NamedTuple):
    base: ModelConfig
    adapters: list[Path]  # the one that was named comes first

    @property
    def tokenizer_folder(self) -> Path | None:
        """The first adapter that brings a tokenizer. Without one, the base's is used."""
        return next((each for each in self.adapters if (each / "tokenizer_config.json").is_file()), None)


def unstack(model: ModelConfig) -> Stack:
    """`model.revision` is that of the base, since a folder has none."""
    adapters: list[Path] = []
    while ((folder := Path(model.name).expanduser()) / _SETTINGS).is_file() and not (folder / "config.json").exists():
        require(
            len(adapters) < _MAX_ADAPTERS,
            f"{adapters[0] if adapters else folder} rests on more than {_MAX_ADAPTERS} adapters, or on itself. "
            f"Check base_model_name_or_path in its {_SETTINGS}.",
        )
        try:
            settings = json.loads((folder / _SETTINGS).read_bytes())
            kind, name, revision = settings["peft_type"], settings["base_model_name_or_path"], settings.get("revision")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(f"{folder / _SETTINGS} is damaged ({error!r}). Save the adapter again.") from error
        require(kind == "LORA", f"{folder} holds an adapter of the kind {kind}. Merge it, and name the merged model.")
        require(
            name and isinstance(name, str),
            f"{folder / _SETTINGS} names no model. Set its base_model_name_or_path to a hub id or a folder.",
        )
        adapters.append(folder)
        model = replace(model, name=name, revision=model.revision or revision)
    return Stack(model, adapters)
