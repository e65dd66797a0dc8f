"""The large tensors of a sharded run's checkpoint. Each rank writes and reads its own parts, as safetensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from torch.distributed import checkpoint

from ablation.errors import UsageError, require
from ablation.training.ranks import Ranks
from ablation.training.sharded.saving import in_files


def write_shards(tensors: Mapping[str, Tensor], folder: Path) -> int:
    """Returns the bytes of all ranks' files."""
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
