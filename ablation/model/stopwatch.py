"""Times the parts of a step where they run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ablation.model.device import now


class Stopwatch:
    """Each reading waits for the device, so it takes none until it is switched on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] | None = None

    @contextmanager
    def running(self) -> Iterator[dict[str, float]]:
        """Yields the seconds of each part, which are complete on exit."""
        self._seconds = defaultdict(float)
        try:
            yield self._seconds
        finally:
            self._seconds = None

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        if self._seconds is None:
            yield
            return
        start = now(self._device)
        yield
        self._seconds[name] += now(self._device) - start
