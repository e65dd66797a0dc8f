"""A run's checkpoint: one safetensors file, replaced atomically. Loading it executes no code."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ablation.errors import UsageError, require
from ablation.files import FORMAT_VERSION, replacing
from ablation.training.trainer import Trainer


def save_checkpoint(path: Path, trainer: Trainer, step: int, device_seconds: float) -> None:
    tensors = {f"weights/{name}": weight.detach() for name, weight in trainer.policy.trainable().items()}
    plain: dict[str, Any] = {}
    for index, state in trainer.optimizer.state_dict()["state"].items():
        for key, value in state.items():
            (tensors if isinstance(value, torch.Tensor) else plain)[f"optimizer/{index}/{key}"] = value
    header = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "device_seconds": device_seconds,
        "optimizer": plain,
        "trainer": trainer.state(),
    }
    # As a tensor, because a sampler's state can outgrow the file's own header.
    tensors["state"] = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
    with replacing(path) as scratch:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load_checkpoint(path: Path, trainer: Trainer) -> int:
    """Put the trainer back where it was, and return the number of steps that it had taken."""
    try:
        with safe_open(path, "pt") as file, torch.no_grad():
            header = json.loads(file.get_tensor("state").numpy().tobytes())
            require(header["format_version"] <= FORMAT_VERSION, f"{path} is from a later release. Upgrade to read it.")
            for name, weight in trainer.policy.trainable().items():
                weight.copy_(file.get_tensor(f"weights/{name}"))
            names = file.keys()
            # Cloned, so that nothing stays mapped to a file that the next checkpoint replaces.
            stored = {name: file.get_tensor(name).clone() for name in names if name.startswith("optimizer/")}
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it to start the run again.") from error
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in (stored | header["optimizer"]).items():
        _, index, key = name.split("/", 2)
        state[int(index)][key] = value
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": dict(state)})
    trainer.policy.version += 1
    trainer.restore(header["trainer"])
    return header["step"]
