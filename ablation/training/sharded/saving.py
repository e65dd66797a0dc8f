"""The files of a sharded run: its trained model, and the large tensors of its checkpoint."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import checkpoint
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ablation.errors import UsageError, require
from ablation.model.policy import Policy
from ablation.model.sharding import whole
from ablation.training.ranks import Ranks

_FILE_BYTES = 2**30


def save_sharded(policy: Policy, folder: Path) -> None:
    """As `from_pretrained` loads it, gathering a small part of it at a time."""
    is_main, model = Ranks.current().is_main, policy.model
    if policy.has_adapter:
        adapter = {name: whole(weight.detach()).cpu() for name, weight in policy.trainable().items()}
        if is_main:
            model.save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)
            policy.tokenizer.save_pretrained(folder)
        return
    if is_main:
        model.config.architectures = [type(model).__name__]
        for part in model.config, model.generation_config, policy.tokenizer:
            part.save_pretrained(folder)
    distinct = dict(model.named_parameters()) | dict(model.named_buffers())  # a tied weight is saved once
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name in distinct}
    files, places = list(in_files(tensors)), dict[str, str]()
    for number, names in enumerate(files, 1):
        gathered = {name: whole(tensors[name]).cpu() for name in names}
        if is_main:
            file = f"model-{number:05}-of-{len(files):05}.safetensors"
            stored = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, gathered).items()}
            save_file(stored, folder / file, {"format": "pt"})
            places |= dict.fromkeys(stored, file)
    if is_main:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=1))


def in_files(tensors: Mapping[str, Tensor], file_bytes: int = _FILE_BYTES) -> Iterator[list[str]]:
    """The names in runs of about a file's size. A module's tensors stay together, as converting them may need."""
    names: list[str] = []
    for _, module in groupby(tensors, lambda name: name.rpartition(".")[0]):
        names += module
        if sum(tensors[name].nbytes for name in names) >= file_bytes:
            yield names
            names = []
    if names:
        yield names


def write_shards(tensors: Mapping[str, Tensor], folder: Path) -> int:
    """Each rank writes its own parts, as safetensors. Returns the bytes of all ranks' files."""
    # A file is put together in the host's memory, so none may be large.
    files = {name: number for number, names in enumerate(in_files(tensors), 1) for name in names}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _raising(OSError, f"Cannot write {folder}"):
        checkpoint.save(dict(tensors), storage_writer=writer)
    return _size(folder)


def read_shards(tensors: Mapping[str, Tensor], folder: Path, size: int) -> None:
    """Fill `tensors` in place. `size` is what writing returned: the reader would not miss every file that is gone."""
    damaged = f"{folder} is damaged. Delete the run's checkpoint to start the run again"
    require(_size(folder) == size, f"{damaged}: some of its files are missing or cut short.")
    with _raising(UsageError, damaged):
        checkpoint.load(dict(tensors), storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)))


def _size(folder: Path) -> int:
    return Ranks.current().on_main(lambda: sum(file.stat().st_size for file in folder.glob("*.safetensors")))


@contextmanager
def _raising(kind: type[Exception], message: str) -> Iterator[None]:
    """One rank's failure reaches all, wrapped in something that is not an Exception."""
    try:
        yield
    except checkpoint.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise kind(f"{message}: {cause}") from cause
