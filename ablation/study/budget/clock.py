"""A run's view of its allowance."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ablation.study.record.processes import STOP_SIGNALS


class AllowanceClock:
    """Counts from the launch, since start-up is part of the allowance.

    After a checkpoint it counts from the first reading instead, which comes when training goes on: loading again
    is the contingency's cost.
    """

    def __init__(self, allowance: float, kept: float, devices: int, launched: float) -> None:
        self.allowance, self._kept, self.devices = allowance, kept, devices
        self.paused_seconds = 0.0  # device-seconds
        self._since = None if kept else launched  # on `time.monotonic`
        self._stop = False

    def catch_stop_signals(self) -> None:
        """From now on a signal asks for a checkpoint. Until now it ends the process, which has nothing to lose."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_stop", True))

    def spent(self) -> float:
        now = time.monotonic()
        if self._since is None:
            self._since = now
        return self._kept + (now - self._since) * self.devices - self.paused_seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that the evaluation reserve pays."""
        before = self.spent()
        try:
            yield
        finally:
            self.paused_seconds += self.spent() - before

    def wall_seconds_left(self) -> float:
        return (self.allowance - self.spent()) / self.devices

    def stop_requested(self) -> bool:
        return self._stop
