"""Linear layers on a CPU in fp32, each by its fastest route. torch's own fp32 products do not use oneDNN."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ablation_kernels.products import FEW_ROWS, MKL_IS_AT_HOME, onednn_linear, row_major

# Up to this many rows, torch's own matrix-vector code is the fastest.
_VECTOR_ROWS = 3 if MKL_IS_AT_HOME else 2
# Packing a weight costs what it saves in about this many passes.
_PASSES_TO_PACK = 8
# With narrower vectors, few rows are no faster on a packed weight than by streaming the plain one.
_PACKING_SUITS_FEW_ROWS = torch.backends.cpu.get_cpu_capability() == "AVX512"


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def joined(parts: Sequence[Affine], dtype: torch.dtype) -> Affine:
    """One layer whose output is that of all the parts, side by side. Not differentiable."""

    def join(tensors: list[Tensor]) -> Tensor:
        return (
            tensors[0].detach().to(dtype) if len(tensors) == 1 else torch.cat([t.detach().to(dtype) for t in tensors])
        )

    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in parts]
    has_bias = any(part.bias is not None for part in parts)
    return Affine(join([part.weight for part in parts]), join(biases) if has_bias else None)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return _affine(inputs, weight, bias)
    if MKL_IS_AT_HOME:
        return nn.functional.linear(inputs, weight, bias)
    output = _Product.apply(inputs, weight)
    return output if bias is None else output + bias


def decoding_linears(
    parts: Sequence[Affine], passes: int | None, rows: int | None
) -> Callable[[Tensor], Sequence[Tensor]]:
    """Layers with one input that are about to run up to `passes` times, on up to `rows` rows, with no gradient.

    Where it pays they are joined and copied into oneDNN's layout, which takes the room of the gradient. A frozen
    weight has no such room, and is not copied. The outputs may have any strides.
    """

    def unpacked(inputs: Tensor) -> Sequence[Tensor]:
        flat, shape = inputs.flatten(0, -2), (*inputs.shape[:-1], -1)
        if MKL_IS_AT_HOME and len(flat) <= _VECTOR_ROWS:
            return [nn.functional.linear(inputs, *part) for part in parts]
        outputs = [
            _product(flat, weight) if bias is None else _product(flat, weight).add_(bias) for weight, bias in parts
        ]
        return [output.view(shape) for output in outputs]

    most_unpacked = _VECTOR_ROWS if _PACKING_SUITS_FEW_ROWS else FEW_ROWS
    pays = (passes is None or passes >= _PASSES_TO_PACK) and (rows is None or rows > most_unpacked)
    if not (pays and all(part.weight.requires_grad for part in parts)):
        return unpacked
    weight, bias = joined(parts, torch.float32)
    packed, sizes = torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS), [len(part.weight) for part in parts]
    unpacked_size = most_unpacked * weight.shape[1]

    def forward(inputs: Tensor) -> Sequence[Tensor]:
        if inputs.numel() <= unpacked_size:
            return unpacked(inputs)
        output = onednn_linear(inputs, packed, bias)
        return output.split_with_sizes(sizes, -1) if len(sizes) > 1 else [output]

    return forward


def _affine(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = row_major(_product(inputs.flatten(0, -2), weight)).view(*inputs.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` for two matrices, stored by rows or by columns. Not differentiable."""
    count = rows.shape[0]
    if count <= _VECTOR_ROWS:
        return (weight @ rows.contiguous().T).T
    if count <= FEW_ROWS and weight.is_contiguous():
        return onednn_linear(weight, rows).T
    return onednn_linear(rows, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _affine(inputs, weight).detach()  # or autograd would forbid changing this view in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        upstream = upstream.contiguous()
        of_inputs = _affine(upstream, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_inputs, None
        return of_inputs, _affine(row_major(upstream.flatten(0, -2).T), inputs.flatten(0, -2).T)
