"""A run's checkpoint: one safetensors file, replaced atomically. Loading it executes no code.

For a sharded run that file names a folder, in which the ranks have put the large tensors. Every rank calls these
functions.
"""

import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ablation.errors import UsageError
from ablation.model.policy import Policy
from ablation.model.sharding import whole
from ablation.storage.files import replacing_from_folder
from ablation.storage.migrations import FORMAT_VERSION, migrated
from ablation.training.ranks import Ranks
from ablation.training.trainer import Trainer


def save_checkpoint(path: Path, trainer: Trainer, step: int, device_seconds: float) -> None:
    weights = _optimized(trainer)
    large: dict[str, Tensor] = {}
    small: dict[str, Tensor] = {}
    plain: dict[str, Any] = {}
    for index, state in trainer.optimizer.state_dict()["state"].items():
        for key, value in state.items():
            kind = plain if not isinstance(value, Tensor) else large if value.shape == weights[index].shape else small
            kind[f"optimizer/{index}/{key}"] = value
    header = {"step": step, "device_seconds": device_seconds, "optimizer": plain, "trainer": trainer.state()}
    _save(path, trainer.policy, large, small, header)


def save_trained(path: Path, policy: Policy, step: int, device_seconds: float) -> None:
    """The weights alone, of a run that has only its evaluation left."""
    _save(path, policy, {}, {}, {"step": step, "device_seconds": device_seconds, "trained": True})


def load_checkpoint(path: Path, trainer: Trainer) -> int:
    """Put the trainer back where it was, and return the number of steps that it had taken."""
    weights = _optimized(trainer)
    with _opened(path) as (file, header):
        names = file.keys()
        # Cloned, so that nothing stays mapped to a file that the next checkpoint replaces.
        stored = {name: file.get_tensor(name).clone() for name in names if name.startswith("optimizer/")}
        in_shards = {name: torch.empty_like(weights[int(name.split("/")[1])]) for name in header.get("in_shards", ())}
        _load(path, file, header, trainer.policy, in_shards)
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in (stored | in_shards | header["optimizer"]).items():
        _, index, key = name.split("/", 2)
        state[int(index)][key] = value
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": dict(state)})
    trainer.restore(header["trainer"])
    return header["step"]


def load_trained(path: Path, policy: Policy) -> tuple[int, float] | None:
    """If `save_trained` wrote the file, load it, and return the steps and the device-seconds that they took."""
    if not path.exists():
        return None
    with _opened(path) as (file, header):
        if not header.get("trained"):
            return None
        _load(path, file, header, policy, {})
    return header["step"], header["device_seconds"]


def remove_checkpoint(path: Path) -> None:
    """For one rank alone."""
    path.unlink(missing_ok=True)
    shutil.rmtree(_shards(path), ignore_errors=True)


def _save(
    path: Path, policy: Policy, large: dict[str, Tensor], small: dict[str, Tensor], header: dict[str, Any]
) -> None:
    ranks = Ranks.current()
    if policy.is_sharded:
        from ablation.training.sharded.saving import write_shards

        ranks.on_main(lambda: _remove_unnamed_shards(path))
        header = header | {"shards": ranks.from_main(uuid.uuid4().hex[:8]), "in_shards": list(large)}
        try:
            header["shard_bytes"] = write_shards(large | _weights(policy), _shards(path) / header["shards"])
        except OSError:  # which reaches every rank; a full disk must have room for the run's result again
            ranks.on_main(lambda: _remove_unnamed_shards(path))
            raise
        tensors = {name: whole(tensor) for name, tensor in small.items()}
    else:
        tensors = large | small | _weights(policy)
    if not ranks.is_main:
        return
    # As a tensor, because a sampler's state can outgrow the file's own header.
    text = json.dumps({"format_version": FORMAT_VERSION} | header)
    tensors["state"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    with replacing_from_folder(path) as scratch:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
    if policy.is_sharded:
        _remove_unnamed_shards(path)


@torch.no_grad()
def _load(path: Path, file: Any, header: dict[str, Any], policy: Policy, in_shards: Mapping[str, Tensor]) -> None:
    """Fills the weights and `in_shards`."""
    if "shards" in header:
        from ablation.training.sharded.saving import read_shards

        read_shards(
            _weights(policy) | dict(in_shards), _shards(path) / Path(header["shards"]).name, header["shard_bytes"]
        )
    else:
        for name, weight in _weights(policy).items():
            weight.copy_(file.get_tensor(name))
    policy.version += 1


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            yield file, migrated(json.loads(file.get_tensor("state").numpy().tobytes()), path)
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it to start the run again.") from error


def _weights(policy: Policy) -> dict[str, Tensor]:
    return {f"weights/{name}": weight.detach() for name, weight in policy.trainable().items()}


def _optimized(trainer: Trainer) -> list[Tensor]:
    """In the order by which the optimizer numbers its state."""
    return [weight for group in trainer.optimizer.param_groups for weight in group["params"]]


def _shards(path: Path) -> Path:
    return path.with_suffix(".shards")


def _remove_unnamed_shards(path: Path) -> None:
    """Those of the checkpoint before, or of one that a kill cut short."""
    named = None
    if path.exists():
        with _opened(path) as (_, header):
            named = header.get("shards")
    for folder in _shards(path).glob("*"):
        if folder.name != named:
            shutil.rmtree(folder, ignore_errors=True)
