"""Evaluates a run at the curve's marks, each on the weights of the last step that had finished by then.

Whether a step ends before a mark is known only afterwards, so the weights are copied before one that may not.
Every rank has a recorder, and follows the main rank's clock.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from ablation.metrics import StepRecord
from ablation.model.policy import Policy
from ablation.model.sharding import own_part
from ablation.records import CURVE_MARKS
from ablation.storage.files import write_json
from ablation.study.budget.clock import AllowanceClock
from ablation.study.record.results import CURVE, Curve, CurvePoint, read_record
from ablation.training.ranks import Ranks

_SLOWER_STEP = 1.5  # times the slowest recent step: how near a mark must be for a copy


class CurveRecorder:
    def __init__(
        self,
        policy: Policy,
        folder: Path,
        clock: AllowanceClock,
        steps: int | None,
        evaluate: Callable[[int], Sequence[float]],
    ) -> None:
        """`steps` is `budget.steps`. `evaluate` takes a mark's index, and scores each item on the policy as it is."""
        self._policy, self._path, self._clock, self._evaluate = policy, folder / CURVE, clock, evaluate
        self._counts_steps = steps is not None
        self._marks = [share * clock.allowance if steps is None else int(share * steps) for share in CURVE_MARKS]
        self._points: list[CurvePoint] = []
        self._copy: list[Tensor] = []
        self._has_copy = self._has_moved = False  # of the weights that the present step started from
        self._accounted = 0.0
        self._ranks = Ranks.current()

    def start(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        self.restore(step)
        optimizer.register_step_pre_hook(self._before_weights_move)

    def restore(self, step: int) -> None:
        stored = self._ranks.on_main(lambda: read_record(Curve, self._path)) or Curve(())
        # Points past the checkpoint belong to steps that are about to be taken again.
        for point, mark in zip(stored.points, self._marks, strict=False):
            if point.step <= step and mark <= self._position(step):
                self._points.append(point)
        self._write()

    def before_step(self, step: int, expected_seconds: float) -> None:
        self._record(self._position(step), step)
        self._has_copy = self._has_moved = False
        self._copy_if_within(_SLOWER_STEP * expected_seconds * self._clock.devices or math.inf)

    def after_step(self, record: StepRecord) -> None:
        if not self._counts_steps and self._next_mark() < record.device_seconds:
            with self._copied_weights() if self._has_copy else nullcontext():
                self._record(record.device_seconds, record.step - self._has_copy)

    def finish(self, step: int, final_scores: Sequence[float]) -> Curve:
        """No step finished after the marks that are left, so the final evaluation is theirs too."""
        for share in (*CURVE_MARKS, 1.0)[len(self._points) :]:
            self._add(share, step, final_scores)
        return Curve(tuple(self._points))

    def _position(self, step: int) -> float:
        return step if self._counts_steps else self._ranks.on_main(self._clock.spent)

    def _next_mark(self) -> float:
        return (*self._marks, math.inf)[len(self._points)]

    def _record(self, position: float, step: int) -> None:
        """Add the points up to `position`, all on the policy as it is."""
        while self._next_mark() <= position:
            mark = len(self._points)
            with self._clock.paused():
                scores = self._evaluate(mark)
            self._add(CURVE_MARKS[mark], step, scores)

    def _add(self, share: float, step: int, scores: Sequence[float]) -> None:
        seconds, self._accounted = self._clock.paused_seconds - self._accounted, self._clock.paused_seconds
        self._points.append(CurvePoint(share=share, step=step, scores=tuple(scores), device_seconds=seconds))
        self._write()

    def _write(self) -> None:
        if self._ranks.is_main:
            write_json(self._path, Curve(tuple(self._points)))

    def _before_weights_move(self, *_: object) -> None:
        """A step that stalled may have passed a mark which seemed far off."""
        if not (self._has_copy or self._has_moved):
            self._copy_if_within(0.0)
        self._has_moved = True

    def _copy_if_within(self, device_seconds: float) -> None:
        mark = self._next_mark()
        if self._counts_steps or mark == math.inf:
            return
        if self._ranks.on_main(lambda: mark - self._clock.spent() > device_seconds):
            return
        with self._clock.paused():
            weights = list(map(own_part, self._policy.trainable().values()))
            self._copy = self._copy or [torch.empty_like(weight, device="cpu") for weight in weights]
            for copy, weight in zip(self._copy, weights, strict=True):
                copy.copy_(weight)
        self._has_copy = True

    @contextmanager
    def _copied_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """In place, since shards and captured graphs keep the weights' addresses."""
        with self._clock.paused():
            for index, weight in enumerate(map(own_part, self._policy.trainable().values())):
                copy, self._copy[index] = self._copy[index], weight.to("cpu", copy=True)
                weight.copy_(copy)
        self._policy.version += 1
