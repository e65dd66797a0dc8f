"""A decoder layer's normalisation and rotary embedding, in fewer passes over memory than their plain formulas take."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if inputs.dtype != weight.dtype:  # under autocast
        inputs = inputs.to(weight.dtype)
    if not inputs.is_cpu or inputs.element_size() < 4:  # torch has one kernel for it on a GPU, and none on a CPU
        return nn.functional.rms_norm(inputs, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _Norm.apply(inputs, weight, epsilon)
    return (inputs * _inverse_rms(inputs, epsilon)).mul_(weight)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + D/2) of `heads` [..., D]. `cos` is [..., D], and `sin` only its first half."""
    return _Rotation.apply(heads, cos, sin) if torch.is_grad_enabled() else _turn(heads, cos, sin, 1)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / inputs.shape[-1]).rsqrt_()


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = heads * cos
    (first, second), (turned_first, turned_second) = heads.chunk(2, -1), turned.chunk(2, -1)
    turned_first.addcmul_(second, sin, value=-direction)
    turned_second.addcmul_(first, sin, value=direction)
    return turned


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = _inverse_rms(inputs, epsilon)
        unit = inputs * inverse
        ctx.save_for_backward(unit, inverse, weight)
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        unit, inverse, weight = ctx.saved_tensors
        products = upstream * unit
        of_weight = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = products.mul_(weight).sum(-1, keepdim=True)
        of_unit = torch.mul(upstream, weight, out=products)
        return of_unit.addcmul_(unit, along, value=-1 / len(weight)).mul_(inverse), of_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(upstream, cos, sin, -1), None, None
