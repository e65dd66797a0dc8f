"""Means that are put together from micro-batches, optimizer steps and ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Totals = dict[str, tuple[float, float]]  # by name: a sum, and how many values it holds


class Tally:
    """The sums stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, Tensor | float]] = {}

    def add(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        before, counted = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = before + total, counted + count

    def add_values(self, name: str, values: Tensor) -> None:
        self.add(name, values.detach().float().sum(), values.numel())

    def totals(self) -> Totals:
        numbers = iter(read_together([number for pair in self._sums.values() for number in pair]))
        return {name: (next(numbers), next(numbers)) for name in self._sums}


def read_together(numbers: Sequence[Tensor | float]) -> list[float]:
    """With one wait for the device."""
    tensors = [number.reshape(()).double() for number in numbers if isinstance(number, Tensor)]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    return [next(read) if isinstance(number, Tensor) else float(number) for number in numbers]


def means(parts: Iterable[Totals]) -> dict[str, float]:
    whole = Tally()
    for part in parts:
        for name, (total, count) in part.items():
            whole.add(name, total, count)
    return {name: total / count for name, (total, count) in whole.totals().items() if count}
