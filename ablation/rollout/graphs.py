"""Runs the fixed step as CUDA graphs, one for each window, and as it is wherever that cannot be trusted.

A graph keeps addresses, not tensors. These live for one rollout, inside which the cache, the weights and their
low-precision copies all stay where they are. So no graph meets changed weights, and an update has all the memory.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ablation.model.policy import Policy, nearly_equal
from ablation.rollout.fixed_step import FixedStep, Window

_log = logging.getLogger(__name__)
_FAILURES: WeakKeyDictionary[Policy, str] = WeakKeyDictionary()


def capture_failure(policy: Policy) -> str | None:
    """Why its decoding step is no longer captured, if an attempt has failed."""
    return _FAILURES.get(policy)


class StepGraphs:
    def __init__(self, step: FixedStep, capture: bool) -> None:
        self._step, policy = step, step.policy
        # A sharded layer gathers its weights, at a new address, each time that it is called.
        self._captures = capture and policy.device.type == "cuda" and not policy.is_sharded and policy not in _FAILURES
        # The graphs can share their scratch memory, since a step leaves nothing there that a later one reads.
        self._pool = torch.cuda.graph_pool_handle() if self._captures else None
        self._graphs: dict[Window, torch.cuda.CUDAGraph] = {}

    def run(self, window: Window) -> None:
        """Take one step."""
        if window in self._graphs:
            self._graphs[window].replay()
        elif not (self._captures and self._run_first(window)):
            self._step(window)

    def close(self) -> None:
        """Left to the garbage collector, a graph might be destroyed in the middle of a later capture."""
        self._graphs.clear()

    def _run_first(self, window: Window) -> bool:
        """Returns whether the step was taken. If not, all is as it was."""
        before = self._saved()
        try:
            self._graphs[window] = self._checked_graph(window, before)
        except RuntimeError as error:
            self._captures = False
            reason = _FAILURES[self._step.policy] = str(error).strip().partition("\n")[0].rstrip(".")
            _log.warning(
                f"The decoding step of this {self._step.policy.architecture.model_type} model cannot run as a CUDA "
                f"graph: {reason}. It runs uncaptured, which samples the same and is slower."
            )
            self._restore(before)
        return self._captures

    def _checked_graph(self, window: Window, before: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        """Takes the step both ways from the same state. The second only writes the same cache entries again."""
        step, graph = self._step, torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), _capture_stream(step.policy.device)
        side.wait_stream(main)
        try:
            # `torch.cuda.graph` alone would stay on its stream after a failure.
            with torch.cuda.stream(side):
                # This also lets the libraries set themselves up. A wait must show here: in a capture it is an error
                # of the driver's, from which torch does not recover cleanly.
                with _refusing_waits():
                    plain = step(window)
                self._restore(before)
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                    replayed = step(window)
        finally:
            main.wait_stream(side)
        graph.replay()
        # Broken weights are not the graph's fault, so NaN equals NaN.
        if not nearly_equal(*(logits.nan_to_num(0, 0, 0).to(step.policy.precision) for logits in (replayed, plain))):
            raise RuntimeError("its replay gives other logits than the plain step")
        # From the graph's own logits, so that no rounding can tip a draw.
        after = self._saved()
        self._restore(before)
        step.advance(replayed)
        if not all(map(torch.equal, map(torch.nan_to_num, after), map(torch.nan_to_num, step.state))):
            raise RuntimeError("its replay draws or stops otherwise than the plain step")
        return graph

    def _saved(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._step.state]

    def _restore(self, saved: Sequence[Tensor]) -> None:
        for buffer, values in zip(self._step.state, saved, strict=True):
            buffer.copy_(values)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
