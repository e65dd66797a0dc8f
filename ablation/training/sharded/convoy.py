"""Lets ranks with unequal work share a sharded model.

A pass through a layer is a collective, so a rank that has finished must keep making passes, on one token, until all
have. Each pass is announced first, which tells the finished ranks whether a backward pass will follow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from ablation.errors import Diverged, require
from ablation.training.ranks import PATIENCE

_UNEVEN = (
    "Under runtime.sharding=fsdp an update must make the same passes through the model in every micro-batch, with a "
    "backward pass after each one that has gradients. Use update=packed or update=dense."
)


@cache
def _host_group() -> Any:
    """Announcements go between the hosts, so that they never wait for a GPU."""
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


class Convoy:
    def __init__(self, first_layer: nn.Module, idle_pass: Callable[[], Tensor]) -> None:
        self._group, self._idle_pass = _host_group(), idle_pass
        self._trains = any(weight.requires_grad for weight in first_layer.parameters())
        self._is_idle = self._awaits_backward = False
        first_layer.register_forward_pre_hook(self._before_pass, prepend=True)
        first_layer.register_forward_hook(self._after_pass)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Any other error ends the whole job, so it waits for nobody."""
        try:
            yield
        except Diverged:
            self._keep_company()
            raise
        self._keep_company()

    def _keep_company(self) -> None:
        self._is_idle = True
        while any(passes := self._announce(forward=False, backward=False)):
            with torch.set_grad_enabled(passes[1]):
                output = self._idle_pass()
            if output.requires_grad:
                output.backward(torch.zeros_like(output))
        self._is_idle = False

    def _announce(self, forward: bool, backward: bool) -> list[bool]:
        """Whether any rank is about to make a pass without gradients, and one with them."""
        passes = torch.tensor([forward, backward], dtype=torch.int32)
        distributed.all_reduce(passes, group=self._group)
        require(not passes.all(), _UNEVEN)
        return passes.bool().tolist()

    def _before_pass(self, *_: object) -> None:
        if not self._is_idle:
            require(not self._awaits_backward, _UNEVEN)
            backward = self._trains and torch.is_grad_enabled()
            self._announce(not backward, backward)

    def _after_pass(self, layer: nn.Module, inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            self._awaits_backward = True
            hidden.register_hook(lambda _: setattr(self, "_awaits_backward", False))
