"""Side-by-side measurement: interleaved timings, their ratios, and peak memory. It needs torch alone."""

import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ablation.model.device import now


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} [{self.low:.2f}, {self.high:.2f}]"


def interleaved_seconds(
    work: Mapping[str, Callable[[], object]], repeats: int, device: torch.device, warmups: int = 1
) -> dict[str, list[float]]:
    """Time each piece of work once a round, so that drift hits all alike. Each round starts one piece later."""
    names = list(work)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(-warmups, repeats):
        first = round_index % len(names)
        for name in names[first:] + names[:first]:
            start = now(device)
            work[name]()
            if round_index >= 0:
                seconds[name].append(now(device) - start)
    return seconds


def paired_ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    """The median of candidate over baseline, with the sign test's interval: at least 95% from 6 pairs on."""
    ratios = sorted(after / before for before, after in zip(baseline, candidate, strict=True))
    count = len(ratios)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    trimmed = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return Ratio(statistics.median(ratios), ratios[trimmed], ratios[-1 - trimmed])


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `work` holds at once, above what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # The process's resident size would hide whatever the allocator kept from earlier work.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)
