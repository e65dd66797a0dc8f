"""The measures of error that the gate's checks share."""

import math

import torch
from torch import Tensor


def norm(tensor: Tensor) -> float:
    # Row by row: one long fp32 sum loses digits, and a float64 copy of a whole head is large.
    return float(torch.atleast_2d(tensor).norm(dim=-1).double().norm())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 error over the expected norm. Where 0 is expected, the L2 error itself."""
    return norm(actual - expected) / (norm(expected) or 1.0)


def largest_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max()) if expected.numel() else 0.0


def signed_error(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """How much too large `actual` is as a whole (0.001 for `1.001 * expected`), and that figure's rounding noise."""
    by_row = ((actual - expected) * expected).reshape(len(expected), -1).sum(1) / (norm(expected) ** 2 or math.inf)
    return float(by_row.sum()), float(by_row.norm())
