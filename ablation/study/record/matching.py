"""Whether a run got what the others got: the same allowance, the same hardware, and its device to itself."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ablation.study.record.results import RunResult

MATCH_TOLERANCE = 0.05
STARVED_SHARE = 0.15  # of its wall time, lost to pauses and to other processes
SLOW_DEVICE = 0.6  # of the usual speed

_ALIKE_SHARE = 0.1


@dataclass(frozen=True)
class Usual:
    """What the completed runs of a study got."""

    allowance: float | None
    steps: int | None  # `budget.steps`
    device: str | None
    gflops: float | None

    @classmethod
    def among(cls, results: Sequence[RunResult], allowance: float | None, steps: int | None) -> "Usual":
        completed = [result for result in results if result.status == "completed"]
        devices = Counter(result.hardware.get("device") for result in completed)
        device = devices.most_common(1)[0][0] if devices else None
        speeds = sorted(r.probe_gflops for r in completed if r.probe_gflops and r.hardware.get("device") == device)
        # The upper quartile, so that it holds even if all of one arm's runs were slowed.
        return cls(allowance, steps, device, speeds[3 * len(speeds) // 4] if speeds else None)

    def mismatch(self, result: RunResult) -> str | None:
        if result.status != "completed" or not self.allowance:
            return None
        if (device := result.hardware.get("device")) != self.device:
            return f"It ran on {device}, and most runs on {self.device}."
        if starvation := self.starvation(result):
            return starvation
        if self.steps is not None:
            done = result.steps == self.steps
            return None if done else f"Its allowance ended after {result.steps} of {self.steps} steps."
        if result.allowance is not None and result.allowance < (1 - MATCH_TOLERANCE) * self.allowance:
            return f"The contingency had run out, so it got {result.allowance / self.allowance:.0%} of the allowance."
        if result.allowance_used > (1 + MATCH_TOLERANCE) * self.allowance:
            return f"It used {result.allowance_used / self.allowance:.0%} of the allowance."
        return None if result.steps else "Its allowance ended before its first step."

    def starvation(self, result: RunResult) -> str | None:
        """A run that took all of `budget.steps` lost nothing by being slow."""
        if result.status != "completed" or result.steps == self.steps:
            return None
        if (result.lost_share or 0.0) > STARVED_SHARE:
            return f"It did not get its device: it was paused or kept waiting {result.lost_share:.0%} of the time."
        if result.other_gpu_processes:
            return f"It did not get its device: {result.other_gpu_processes} other process(es) shared its GPU."
        if (speed := self._speed(result)) < SLOW_DEVICE:
            return f"It did not get its device: a speed probe ran at {speed:.0%} of the other runs' rate."
        return None

    def unfairness(self, first: RunResult, second: RunResult) -> str | None:
        """Why the two runs of a seed had unequal chances, if so."""
        pair = first, second
        if any(run.status != "completed" for run in pair) or first.steps == second.steps == self.steps:
            return None
        if first.hardware.get("device") != second.hardware.get("device"):
            return "the two runs had different kinds of device"
        if not self._starved_alike(first, second):
            return "a run did not get its device"
        if self.steps is not None:
            return "a run's allowance ended before its steps did" if first.steps != second.steps else None
        given = [max(run.allowance or 0.0, run.allowance_used) for run in pair]
        return "the two runs had different amounts of time" if max(given) > (1 + MATCH_TOLERANCE) * min(given) else None

    def _starved_alike(self, first: RunResult, second: RunResult) -> bool:
        """Such runs still compare, as when a study has more workers than cores."""
        if not (self.starvation(first) or self.starvation(second)):
            return True
        is_slowed = min(self._speed(first), self._speed(second)) < SLOW_DEVICE  # or the probes differ by noise
        shares = [(1 - (run.lost_share or 0.0)) * (self._speed(run) if is_slowed else 1.0) for run in (first, second)]
        alike = min(shares) >= (1 - _ALIKE_SHARE) * max(shares)
        return alike and (first.other_gpu_processes or 0) == (second.other_gpu_processes or 0)

    def _speed(self, result: RunResult) -> float:
        is_comparable = result.hardware.get("device") == self.device
        return result.probe_gflops / self.gflops if is_comparable and result.probe_gflops and self.gflops else 1.0
