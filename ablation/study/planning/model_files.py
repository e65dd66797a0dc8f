"""Finds a model's files, counts its parameters and fingerprints it, all without torch."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ablation.config import ModelConfig, pocket
from ablation.config.adapters import unstack
from ablation.errors import UsageError, require
from ablation.storage.files import digest_file, safetensors_header
from ablation.storage.schema import digest
from ablation.study.record.plan import ModelShape

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_ADAPTER_WEIGHTS = "adapter_model.*"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class FoundModel:
    config: ModelConfig  # pinned: an absolute folder, or a hub id with its commit
    folder: Path
    parameters: int
    adapters: tuple[Path, ...] = ()  # if it names a LoRA adapter, `folder` is that of the model under it


def find_model(config: ModelConfig, *, fetch_weights: bool) -> FoundModel:
    """Weights are fetched at planning, so that no job is charged for a download or needs the network."""
    base, adapters = unstack(config)
    if adapters:
        return _under_adapters(config, base, adapters, fetch_weights)
    if pocket.is_pocket(config):
        folder = pocket.taught_folder(config) if fetch_weights else pocket.described_folder(config)
        return FoundModel(replace(config, revision=pocket.revision()), folder, _count_parameters(folder))
    folder = Path(config.name).expanduser()
    if config.name and folder.is_dir():
        pinned = replace(config, name=str(folder.resolve()))
    else:
        folder = _snapshot(config, fetch_weights)
        pinned = replace(config, revision=folder.name)
    require(
        (folder / "config.json").is_file(),
        f"model.name={config.name} has no config.json. Name a hub id, or a folder that `save_pretrained` wrote.",
    )
    require(
        _weight_files(folder) or (pinned.revision == folder.name and not fetch_weights),
        f"model.name={config.name} has no weights: no .safetensors or pytorch_model.bin file.",
    )
    return FoundModel(pinned, folder, _count_parameters(folder))


def read_architecture(folder: Path) -> dict[str, Any]:
    """The part of config.json that describes the language model."""
    try:
        shape = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        return dict(shape.get("text_config") or shape)
    except (ValueError, TypeError, AttributeError) as error:
        raise _not_a_model(folder, error) from error


def read_shape(model: FoundModel) -> ModelShape:
    return replace(_shape_by_config(model.folder), parameters=model.parameters)


def fingerprint(model: FoundModel) -> str:
    """A hub model's commit, or a hash of a folder's weights, config and tokenizer.

    The pocket model counts as a folder, since another machine may teach other bits by the same recipe.
    """
    if model.adapters:
        patterns = *_SMALL_FILES, _ADAPTER_WEIGHTS
        own = [
            {path.name: digest_file(path) for name in patterns for path in each.glob(name)} for each in model.adapters
        ]
        return digest([own, fingerprint(find_model(unstack(model.config).base, fetch_weights=False))])
    if not (Path(model.config.name).is_absolute() or pocket.is_pocket(model.config)):
        return str(model.config.revision)
    files = {*_weight_files(model.folder), *(path for name in _SMALL_FILES for path in model.folder.glob(name))}
    return digest({path.name: digest_file(path) for path in files})


def _under_adapters(config: ModelConfig, base: ModelConfig, adapters: list[Path], fetch_weights: bool) -> FoundModel:
    for folder in adapters:
        require(any(folder.glob(_ADAPTER_WEIGHTS)), f"The adapter in {folder} has no weights. Save it again.")
    try:
        found = find_model(base, fetch_weights=fetch_weights)
    except UsageError as error:
        raise UsageError(
            f"{adapters[-1]} is an adapter for another model, which its adapter_config.json names. {error}"
        ) from error
    pinned = replace(config, name=str(adapters[0].resolve()), revision=found.config.revision)
    return replace(found, config=pinned, adapters=tuple(adapters))


def _snapshot(config: ModelConfig, fetch_weights: bool) -> Path:
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    missing = f"Cannot find the model '{config.name}': it is not a folder"
    require(
        config.name.count("/") <= 1 and config.name[:1].isalnum(),
        f"{missing}, nor a hub id. Check model.name.",
    )
    try:
        cached = try_to_load_from_cache(config.name, "config.json", revision=config.revision)
        is_enough = _has_all_weights if constants.HF_HUB_OFFLINE else _is_complete  # offline, it will get no more
        if isinstance(cached, str) and (not fetch_weights or is_enough(Path(cached).parent)):
            return Path(cached).parent
        require(not constants.HF_HUB_OFFLINE, "HF_HUB_OFFLINE is set")
        with disable_progress_bars():
            folder = Path(snapshot_download(config.name, revision=config.revision, allow_patterns=_SMALL_FILES))
        for pattern in _WEIGHTS if fetch_weights else ():
            snapshot_download(config.name, revision=folder.name, allow_patterns=pattern, ignore_patterns="*/*")
            if _weight_files(folder):
                break
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UsageError(
            f"{missing}, and the hub did not give it ({cause}). "
            "Check model.name and model.revision; for a private model, run `hf auth login`."
        ) from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHTS if (files := sorted(folder.glob(pattern)))), [])


def _is_complete(folder: Path) -> bool:
    """Another program may have cached the weights alone, and a job cannot fetch the rest."""
    has_index = len(_weight_files(folder)) == 1 or any(folder.glob("*.index.json"))
    return _has_all_weights(folder) and has_index and any(any(folder.glob(name)) for name in _VOCABULARIES)


def _has_all_weights(folder: Path) -> bool:
    """A download that was cut short leaves some shards, named like `model-00001-of-00004.safetensors`."""
    files = _weight_files(folder)
    shards = files[0].stem.rpartition("-of-")[2] if files else ""
    return len(files) >= (int(shards) if shards.isdigit() else 1)


def _count_parameters(folder: Path) -> int:
    if (shapes := _stored_shapes(folder)) and _has_all_weights(folder):
        return sum(map(math.prod, shapes))
    return _shape_by_config(folder).parameters


def _stored_shapes(folder: Path) -> list[tuple[int, ...]]:
    headers = [safetensors_header(path) for path in folder.glob("*.safetensors")]
    return [tuple(entry["shape"]) for header in headers for entry in header.values() if "shape" in entry]


def _shape_by_config(folder: Path) -> ModelShape:
    """Families name the same sizes differently."""
    architecture = read_architecture(folder)

    def size(*keys: str, default: int = 0) -> int:
        return next((architecture[key] for key in keys if type(architecture.get(key)) is int), 0) or default

    # A config may leave out what its class has a default for. The tallest matrix is then the embedding.
    rows, columns = max((shape for shape in _stored_shapes(folder) if len(shape) == 2), default=(0, 0))
    width = size("hidden_size", "n_embd", "n_embed", "d_model", default=columns)
    vocabulary = size("vocab_size", default=rows)
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=min(rows, 1))
    if not (width and vocabulary and layers):
        raise _not_a_model(folder, KeyError("its width, its vocabulary or its number of layers"))
    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", default=1)
    head_width = size("head_dim", default=width // heads)
    query_width, key_width = heads * head_width, size("num_key_value_heads", default=heads) * head_width
    inner = size("intermediate_size", "n_inner", "ffn_dim", default=3 * width)
    expert, experts = size("moe_intermediate_size", default=inner), size(*_EXPERTS)
    layer = width * (2 * (query_width + key_width) + 3 * (experts * expert or inner))
    is_tied = bool(architecture.get("tie_word_embeddings", True))
    return ModelShape(
        parameters=layers * layer + vocabulary * width * (1 if is_tied else 2),
        layers=layers,
        width=width,
        inner=size("num_experts_per_tok", default=1) * expert if experts else inner,
        query_width=query_width,
        key_width=key_width,
        vocabulary=vocabulary,
        is_tied=is_tied,
        stored_bytes=2 if "16" in str(architecture.get("dtype") or architecture.get("torch_dtype")) else 4,
    )


def _not_a_model(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"{folder / 'config.json'} does not describe a causal language model ({error!r}).")
