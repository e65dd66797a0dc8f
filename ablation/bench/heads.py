"""Times kernels by themselves, on the hidden states that an update really hands them, until their ratio is known."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic

from torch import Tensor

from ablation.bench.head_claim import is_known
from ablation.bench.measure import in_turn, seconds_of
from ablation.bench.timing import HeadTiming
from ablation.config import RunConfig
from ablation.model.policy import Policy
from ablation.records import Group
from ablation.stats.ratios import cost_ratio
from ablation.training.batch import Batch, make_batch
from ablation.training.update import build_update

_LEAST_REPEATS = 8  # a narrow interval from fewer is too often luck
_MOST_REPEATS = 400


@dataclass(frozen=True)
class HeadGoal:
    confidence: float
    seconds: float  # the most that all heads together may take


class _Head:
    """One kernel under one update. The backbone runs once for each batch, outside the timing."""

    def __init__(self, config: RunConfig, policy: Policy, batches: Sequence[Sequence[Group]]) -> None:
        self._config, self._policy, self._batches = config, policy, batches
        self._update = build_update(config, policy)
        self._inputs: dict[int, list[tuple[Batch, Tensor, Tensor | None]]] = {}

    def share_inputs(self, other: "_Head") -> None:
        """A kernel that needs whole groups is handed other micro-batches than one that does not."""
        if self._update.keeps_groups_whole == other._update.keeps_groups_whole:
            self._inputs = other._inputs

    def inputs(self, index: int) -> list[tuple[Batch, Tensor, Tensor | None]]:
        if index not in self._inputs:
            max_tokens, device = self._config.decoding.max_tokens, self._policy.device
            batch = make_batch(self._batches[index], self._update.objective, max_tokens, device)
            if self._config.objective.beta:  # nothing has trained, so the policy is its own reference
                batch = batch.with_logps(ref_logps=self._update.logprobs(batch))
            self._inputs[index] = self._update.head_inputs(batch)
        return self._inputs[index]

    def time(self, index: int) -> float:
        inputs = self.inputs(index)

        def forward_and_backward() -> None:
            for part, hidden, states in inputs:
                self._update.head_backward(part, hidden, states)

        self._policy.model.zero_grad()
        return seconds_of(forward_and_backward, self._policy.device)


def time_heads(
    configs: dict[str, RunConfig], policy: Policy, batches: Sequence[Sequence[Group]], goal: HeadGoal
) -> dict[str, HeadTiming]:
    """For each arm with a kernel other than that of the first arm that has one. TRL's trainer has none."""
    native = {arm: config for arm, config in configs.items() if not config.trainer.option.has_own_parts}
    rival = next(iter(native), "")
    others = {arm: config for arm, config in native.items() if config.kernel != native[rival].kernel}
    deadline, timings = monotonic() + goal.seconds, {}
    for done, (arm, config) in enumerate(others.items() if goal.seconds else ()):
        seconds = (deadline - monotonic()) / (len(others) - done)
        try:
            own, theirs = (
                _Head(each, policy, batches) for each in (config, replace(config, kernel=native[rival].kernel))
            )
            timings[arm] = _time_pair(own, theirs, rival, len(batches), replace(goal, seconds=seconds))
        except Exception:  # the arm's whole steps were timed, and that stands
            timings[arm] = HeadTiming(rival, error=traceback.format_exc())
    return timings


def _time_pair(own: _Head, theirs: _Head, rival: str, batches: int, goal: HeadGoal) -> HeadTiming:
    deadline, timing = monotonic() + goal.seconds, HeadTiming(rival)
    theirs.share_inputs(own)
    longest, is_warm = 0.0, False
    for turn in range(_MOST_REPEATS):
        start = monotonic()
        if start + longest > deadline:
            break
        # Each batch serves twice in a row, so that each kernel goes first on it once.
        index = turn // 2 % batches
        if not (own.inputs(index) and theirs.inputs(index)):  # without contrast a packed update has no work
            continue
        if not is_warm:
            own.time(index)
            theirs.time(index)
            is_warm, start = True, monotonic()
        seconds = {head: head.time(index) for head in in_turn((theirs, own), turn)}
        timing = HeadTiming(
            rival, (*timing.seconds, seconds[own]), (*timing.rival_seconds, seconds[theirs]), (*timing.batches, index)
        )
        longest = max(longest, monotonic() - start)
        may_stop = turn % 2 and len(timing.seconds) >= _LEAST_REPEATS
        if may_stop and is_known(cost_ratio(timing.rival_seconds, timing.seconds, confidence=goal.confidence)):
            break
    if len(timing.seconds) >= 2:
        return timing
    if monotonic() + longest > deadline:
        return HeadTiming(rival, error="study.head_timing_share left no time for two repeats.")
    return HeadTiming(rival, error="No timed batch had reward contrast, so the head had no work.")
