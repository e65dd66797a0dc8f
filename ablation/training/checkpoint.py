"""A run's checkpoint: one safetensors file, replaced atomically. Loading it executes no code."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ablation.errors import UsageError, require
from ablation.files import FORMAT_VERSION, replacing_from_folder
from ablation.model.policy import Policy
from ablation.training.trainer import Trainer


def save_checkpoint(path: Path, trainer: Trainer, step: int, device_seconds: float) -> None:
    tensors: dict[str, Tensor] = {}
    plain: dict[str, Any] = {}
    for index, state in trainer.optimizer.state_dict()["state"].items():
        for key, value in state.items():
            (tensors if isinstance(value, Tensor) else plain)[f"optimizer/{index}/{key}"] = value
    header = {"step": step, "device_seconds": device_seconds, "optimizer": plain, "trainer": trainer.state()}
    _save(path, trainer.policy, tensors, header)


def save_trained(path: Path, policy: Policy, step: int, device_seconds: float) -> None:
    """The weights alone, of a run that has only its evaluation left."""
    _save(path, policy, {}, {"step": step, "device_seconds": device_seconds, "trained": True})


def load_checkpoint(path: Path, trainer: Trainer) -> int:
    """Put the trainer back where it was, and return the number of steps that it had taken."""
    with _opened(path) as (file, header):
        _load_weights(file, trainer.policy)
        names = file.keys()
        # Cloned, so that nothing stays mapped to a file that the next checkpoint replaces.
        stored = {name: file.get_tensor(name).clone() for name in names if name.startswith("optimizer/")}
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in (stored | header["optimizer"]).items():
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
        _load_weights(file, policy)
    return header["step"], header["device_seconds"]


def _save(path: Path, policy: Policy, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    tensors = tensors | {f"weights/{name}": weight.detach() for name, weight in policy.trainable().items()}
    # As a tensor, because a sampler's state can outgrow the file's own header.
    text = json.dumps({"format_version": FORMAT_VERSION} | header)
    tensors["state"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    with replacing_from_folder(path) as scratch:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.get_tensor("state").numpy().tobytes())
            require(header["format_version"] <= FORMAT_VERSION, f"{path} is from a later release. Upgrade to read it.")
            yield file, header
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it to start the run again.") from error


@torch.no_grad()
def _load_weights(file: Any, policy: Policy) -> None:
    for name, weight in policy.trainable().items():
        weight.copy_(file.get_tensor(f"weights/{name}"))
    policy.version += 1
