"""Linear layers on a CPU in fp32, each by its fastest route. torch's own fp32 products do not use oneDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ablation_kernels.products import MKL_IS_AT_HOME, onednn_linear

# Up to this many rows, torch's own matrix-vector code is the fastest.
_VECTOR_ROWS = 3 if MKL_IS_AT_HOME else 2
# Up to this many, oneDNN is faster when it streams the weights and packs the rows than the other way round.
_FEW_ROWS = 48


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if MKL_IS_AT_HOME and torch.is_grad_enabled():
        return nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = _Product.apply(rows, weight) if torch.is_grad_enabled() else _product(rows, weight)
    output = output.view(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


def decoding_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A layer that is about to run for token after token, with no gradient and no change to its weight.

    It keeps a copy of the weight in oneDNN's layout, which takes the room of the gradient. A frozen weight has no
    such room, and is not copied.
    """
    if not weight.requires_grad:
        return partial(linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _FEW_ROWS)
    vector_size = _VECTOR_ROWS * weight.shape[1]

    def forward(inputs: Tensor) -> Tensor:
        if inputs.numel() <= vector_size:
            return nn.functional.linear(inputs, weight, bias) if MKL_IS_AT_HOME else linear(inputs, weight, bias)
        return onednn_linear(inputs, packed, bias)

    return forward


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` for two matrices. Not differentiable."""
    if len(rows) <= _VECTOR_ROWS:
        return (weight @ rows.T).T.contiguous()
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():
        return onednn_linear(weight, rows).T.contiguous()
    return onednn_linear(rows, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        upstream = upstream.contiguous()
        return (
            _product(upstream, weight.T) if ctx.needs_input_grad[0] else None,
            _product(upstream.T.contiguous(), rows.T) if ctx.needs_input_grad[1] else None,
        )
