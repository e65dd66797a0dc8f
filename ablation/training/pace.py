"""How long the next piece of work may take, going by the last few."""

from collections import deque

_REMEMBERED = 5
_STALL = 3.0  # times as long as anything else suggests


class Pace:
    def __init__(self, expected: float) -> None:
        """`expected` is what the study's checks measured, or 0."""
        self._expected = expected
        self._recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    def add(self, seconds: float, lost: float = 0.0) -> None:
        """`lost` is the part in which the process is known not to have had its processor."""
        self._recent.append((seconds, lost))

    def seconds(self) -> float:
        """The slowest of late, unless that one stalled: a second stall is then believed."""
        if not self._recent:
            return self._expected
        *others, (slowest, lost) = sorted(self._recent)
        usual = others[-1][0] if others else min(max(slowest - lost, 0.0), self._expected or slowest)
        return usual if slowest > _STALL * usual else slowest
