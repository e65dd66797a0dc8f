"""The timing harness. Stage 1, `ablate bench`, the doctor and `make gpu-check` all measure with it.

To time functions side by side, call `interleaved_seconds`, which warms up, waits for the device, repeats and takes
turns. It is `seconds_of` under `take_turns`, and those serve work that times itself or is done only once. `peak_bytes`
gives a function's memory; a whole process's is `peak_memory_mb` of an object that lives `Apart`. `ShortRun` times
real training.
"""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ablation.config import RunConfig
from ablation.metrics import StepRecord
from ablation.model.device import now
from ablation.records import Problem

if TYPE_CHECKING:
    from ablation.model.policy import Policy

T = TypeVar("T")


def interleaved_seconds(
    work: Mapping[str, Callable[[], object]], repeats: int, device: torch.device, warmups: int = 1
) -> dict[str, list[float]]:
    """The seconds of each piece of work, paired by repeat as `stats.ratios` takes them."""
    return take_turns(list(work), lambda name, _: seconds_of(work[name], device), repeats, warmups)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """What `work` queues on the device counts, and what was queued before it does not."""
    start = now(device)
    work()
    return now(device) - start


def take_turns(
    names: Sequence[str], turn: Callable[[str, int], T], repeats: int, warmups: int = 0
) -> dict[str, list[T]]:
    """What `turn(name, repeat)` gave, for each name and repeat. Warm-ups are negative repeats, and are not kept."""
    results: dict[str, list[T]] = {name: [] for name in names}
    for repeat in range(-warmups, repeats):
        for name in in_turn(names, repeat):
            result = turn(name, repeat)
            if repeat >= 0:
                results[name].append(result)
    return results


def in_turn(contenders: Sequence[T], repeat: int) -> list[T]:
    """The order of one repeat. Each runs once, so that drift hits all alike, and another goes first each time."""
    first = repeat % max(1, len(contenders))
    return [*contenders[first:], *contenders[:first]]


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


def timed_on(device: torch.device) -> str:
    """The hardware, in words for a table's heading."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"


class ShortRun:
    """A few real steps, whose records hold their times. It is the run's observer, and a clock that never runs out.

    To look at the weights between steps, extend `start` or `before_step`.
    """

    def __init__(self, policy: "Policy", stop_after: int | None = None) -> None:
        """After `stop_after` steps the run is stopped as by a signal: it checkpoints, and raises Interrupted."""
        self.policy, self._stop_after = policy, stop_after
        self.records: list[StepRecord] = []
        self.began = 0.0  # its first step, in `time.time`, which a launching process shares
        self.stopped = 0.0  # when it last asked whether to stop, in `time.monotonic`

    def train(self, config: RunConfig, problems: Sequence[Problem], folder: Path) -> None:
        """Up to `budget.steps`, from the checkpoint in `folder` if there is one."""
        from ablation.training.run import train  # here, because the rest of the harness needs no transformers

        train(config, self.policy, problems, folder, self, observer=self)

    def start(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        self.first_step, self.optimizer = step, optimizer

    def before_step(self, step: int, expected_seconds: float) -> None:
        self.began = self.began or time.time()

    def after_step(self, record: StepRecord) -> None:
        self.records.append(record)

    def spent(self) -> float:
        return 0.0

    def wall_seconds_left(self) -> float:
        return math.inf

    def stop_requested(self) -> bool:
        self.stopped = time.monotonic()
        return len(self.records) == self._stop_after


class Apart:
    """Stands for `factory(*arguments)`, kept in a process of its own so that its memory and its engine are its alone.

    Each method call runs in that process, and waits for its result.
    """

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self._built = self._process.submit(_keep, factory, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._built.result()
            return self._process.submit(_call, method, *arguments).result()

        return call

    def close(self) -> None:
        """Close the object, if it and its process are still there, and end the process."""
        try:
            self._process.submit(_close).exception()
        except RuntimeError:  # the process has died
            pass
        finally:
            self._process.shutdown()


_kept: list[Any] = []  # in that process


def _keep(factory: Callable[..., Any], *arguments: Any) -> None:
    _kept.append(factory(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_kept[0], method)(*arguments)


def _close() -> None:
    while _kept:
        _kept.pop().close()
