"""The processes of one data-parallel run. With one process, every collective here is the identity."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from ablation.errors import Diverged
from ablation.stats.seeds import stream_seed

T = TypeVar("T")
R = TypeVar("R")

# The other ranks wait while the main one writes a checkpoint. Ending a hang is the watchdog's job.
PATIENCE = timedelta(days=1)

_ALONE = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        """Join the process group that `torch.distributed.run` set up, if there is one."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _ALONE.get():
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE)
        return cls(state.process_index, state.num_processes)

    @staticmethod
    @contextmanager
    def alone() -> Iterator[None]:
        """What is built inside works as if this process were the only one."""
        token = _ALONE.set(True)
        try:
            yield
        finally:
            _ALONE.reset(token)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def own_seed(self, seed: int) -> int:
        """An engine numbers its prompts from 0 on every rank, so the ranks must not share a stream."""
        return stream_seed(seed, "rank", self.index) if self.index else seed

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        return self.gather(value)[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """The main rank alone does `work`, and all get its result."""
        result: Any = work() if self.is_main else None
        return self.from_main(result)

    def deal(self, items: Sequence[T], work: Callable[[Sequence[T]], Iterable[R]]) -> list[R]:
        """Each rank works on its share, which may be empty. All get every item's result, or diverge together."""
        if self.count == 1:
            return list(work(items))
        own: Any
        try:
            own = list(work(items[self.index :: self.count]))
        except Diverged as error:
            own = error
        shares = self.gather(own)
        if diverged := next((share for share in shares if isinstance(share, Diverged)), None):
            raise diverged
        return [shares[index % self.count][index // self.count] for index in range(len(items))]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.count > 1:
            for transfer in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                transfer.wait()
