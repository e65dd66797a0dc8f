"""The processes of one data-parallel run. With one process, every collective here is the identity."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

T = TypeVar("T")

# The other ranks wait while the main one evaluates or checkpoints. Ending a hang is the watchdog's job.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """Join the process group that `torch.distributed.run` set up, if there is one."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)
        return cls(state.process_index, state.num_processes)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        return self.gather(value)[0]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.count > 1:
            for transfer in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                transfer.wait()
