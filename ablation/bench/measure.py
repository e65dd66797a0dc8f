"""Side-by-side measurement: interleaved timings and peak memory. It needs torch alone."""

import os
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch

from ablation.model.device import now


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
