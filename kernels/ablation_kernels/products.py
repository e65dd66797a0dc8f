"""The head-sized matrix products, each by the fastest route for its device and precision."""

import math

import torch
from torch import Tensor

# Rows of logits start at multiples of this, so that a GPU's products and loads are aligned for any vocabulary.
_ROW_ALIGNMENT = 16
# torch's own fp32 products go to MKL, which leaves part of an AMD core's vector width unused. oneDNN does not.
_HAS_ONEDNN = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# On Intel's cores MKL is as fast, and faster where an operand is transposed.
MKL_IS_AT_HOME = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
# Below these, oneDNN's set-up costs more than it saves.
_ONEDNN_ROWS, _ONEDNN_WEIGHTS = 48, 2**18
# Up to this many, oneDNN is faster when it streams the weights and packs the rows than the other way round.
FEW_ROWS = 48


def onednn_takes(tensor: Tensor) -> bool:
    return _HAS_ONEDNN and tensor.is_cpu and tensor.dtype == torch.float32


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    large = len(rows) >= _ONEDNN_ROWS and weight.numel() >= _ONEDNN_WEIGHTS
    return large and onednn_takes(rows) and not MKL_IS_AT_HOME and weight.is_contiguous()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def row_major(matrix: Tensor) -> Tensor:
    """`matrix.contiguous()` for a CPU, where torch copies a transposed matrix one number at a time."""
    if matrix.is_contiguous() or not matrix.T.is_contiguous():
        return matrix.contiguous()
    # Shuffling the channels of one pixel is a transposition, and that kernel is vectorised.
    pixel = matrix.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, matrix.shape[1]).view(matrix.shape)


def head_products(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`hidden @ weight.T + bias`. Its rows may be padded, and the padding may be overwritten."""
    if _suits_onednn(hidden, weight):
        return onednn_linear(hidden, weight, bias)
    stride = math.ceil(len(weight) / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    products = hidden.new_empty(len(hidden), stride)[:, : len(weight)]
    if bias is None:
        return torch.mm(hidden, weight.T, out=products)
    return torch.addmm(bias, hidden, weight.T, out=products)


def write_hidden_gradient(total: Tensor, gradients: Tensor, weight: Tensor, scale: float) -> None:
    """`total = scale * gradients @ weight`."""
    if _suits_onednn(gradients, weight):
        torch.mul(onednn_linear(gradients, weight.T), scale, out=total)
    else:
        add_product(total, gradients, weight, keep=False, scale=scale)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, keep: bool, scale: float) -> None:
    """`total = keep * total + scale * left @ right`, never rounded to the precision of the operands."""
    if left.dtype != total.dtype and total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(keep), alpha=scale, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(keep), alpha=scale)
