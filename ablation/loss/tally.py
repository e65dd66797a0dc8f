"""Means that are put together from micro-batches, optimizer steps and ranks."""

from collections.abc import Iterable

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
        return {name: (float(total), float(count)) for name, (total, count) in self._sums.items()}


def means(parts: Iterable[Totals]) -> dict[str, float]:
    whole = Tally()
    for part in parts:
        for name, (total, count) in part.items():
            whole.add(name, total, count)
    return {name: total / count for name, (total, count) in whole.totals().items() if count}
