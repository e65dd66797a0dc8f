"""The two Triton programs that pass over a chunk of logits, and how they are launched.

Triton picks its interpreter when it is first imported, which another library may have done. So the programs call
only Triton's builtins and the function that they are handed, and each launch picks the compiler or the interpreter.
"""

import warnings
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ablation_kernels.interface import Head

COLUMNS = 4096
WARPS = 8
# The interpreter's time goes to each operation more than to each element, so there a program takes many rows.
_INTERPRETED_TILE = 2**17


def _logits(products, inner, outer, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """`outer * tanh(inner * products)` if capped, else `inner * products`; and the derivative."""
    scaled = products.to(tl.float32) * inner
    if CAPPED:
        decay = tl.exp(-2 * tl.abs(scaled))
        far = tl.where(scaled < 0, decay - 1, 1 - decay) / (1 + decay)
        # Near 0 that subtraction cancels, and the series is exact in fp32.
        square = scaled * scaled
        near = scaled * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        tanh = tl.where(square < 0.09, near, far)
        logits = outer * tanh
        slope = inner * outer * (1 - tanh * tanh)
    else:
        logits = scaled
        slope = inner
    return logits, slope


def row_statistics(  # type: ignore[no-untyped-def]
    products,
    maxima,
    log_sums,
    entropies,
    row_count,
    vocabulary,
    stride,
    inner,
    outer,
    LOGITS: tl.constexpr,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One read of each row: an online log-sum-exp that also carries the entropy."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    starts = products + rows[:, None] * stride
    # Finite, so that a first tile of -inf leaves no inf - inf.
    maximum = tl.full((ROWS,), -3e38, tl.float32)
    # Each lane keeps its own sums of exp(shifted) and shifted * exp(shifted): one reduction a tile instead of three.
    totals = tl.full((ROWS, COLUMNS), 0, tl.float32)
    moments = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in range(0, stride, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        # Reading up to the aligned stride keeps the loads 16 bytes wide for any vocabulary.
        tile = tl.load(starts + columns, mask=live[:, None] & (columns < stride), other=0)
        logits, _ = LOGITS(tile, inner, outer, CAPPED)
        logits = tl.where(columns < vocabulary, logits, -float("inf"))
        raised = tl.maximum(maximum, tl.reduce(logits, 1, tl.standard._elementwise_max))
        drop = tl.maximum(maximum - raised, -80.0)[:, None]
        shifted = logits - raised[:, None]
        # Not tl.maximum, which would hide a NaN on a GPU.
        shifted = tl.where(shifted < -80.0, -80.0, shifted)
        weights = tl.exp(shifted)
        rescale = tl.exp(drop)
        moments = (moments + totals * drop) * rescale + weights * shifted
        totals = totals * rescale + weights
        maximum = raised
    total = tl.reduce(totals, 1, tl.standard._sum_combine)
    moment = tl.reduce(moments, 1, tl.standard._sum_combine)
    tl.store(maxima + rows, maximum, mask=live)
    tl.store(log_sums + rows, tl.log(total), mask=live)
    tl.store(entropies + rows, tl.log(total) - moment / total, mask=live)


def softmax_gradient(  # type: ignore[no-untyped-def]
    products,
    maxima,
    factors,
    tilts,
    row_count,
    stride,
    inner,
    outer,
    LOGITS: tl.constexpr,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUND_BY_HAND: tl.constexpr,
    TILTED: tl.constexpr,
):
    """Overwrite one tile with `factor * exp(logits - maximum) * slope`; a tilt adds to the factor."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = rows < row_count
    inside = live & (columns < stride)
    cells = products + rows * stride + columns
    logits, slope = LOGITS(tl.load(cells, mask=inside, other=0), inner, outer, CAPPED)
    maximum = tl.load(maxima + rows, mask=live, other=0)
    shifted = logits - maximum
    factor = tl.load(factors + rows, mask=live, other=0)
    if TILTED:
        factor = factor + tl.load(tilts + rows, mask=live, other=0) * tl.maximum(shifted, -80.0)
    gradient = tl.exp(shifted) * (factor * slope)
    if ROUND_BY_HAND:
        # The interpreter truncates to bf16, which shrinks every gradient. A GPU rounds to the nearest even.
        bits = gradient.to(tl.uint32, bitcast=True)
        gradient = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(cells, gradient.to(products.dtype.element_ty), mask=inside)


def is_interpreted(device: torch.device) -> bool:
    return device.type != "cuda" or triton.knobs.runtime.interpret


@cache
def wrapped(function: Any, interpreted: bool) -> Any:
    if interpreted:
        return InterpretedFunction(function)
    # Counts do not help the compiler, and would multiply the variants that it builds.
    return JITFunction(function, do_not_specialize=["row_count", "vocabulary"])


def constants(program: Any, dtype: torch.dtype, capped: bool, interpreted: bool) -> dict[str, Any]:
    """The compile-time arguments of a launch. On a GPU they depend on nothing else but a tilt."""
    chosen = {"LOGITS": wrapped(_logits, interpreted), "CAPPED": capped, "ROWS": 1, "COLUMNS": COLUMNS}
    if program is softmax_gradient:
        chosen |= {"ROUND_BY_HAND": interpreted and dtype == torch.bfloat16, "TILTED": False}
    return chosen


def launch(program: Any, products: Tensor, head: Head, **arguments: Any) -> None:
    """Run `program` over `products` [rows, V], whose rows are padded to their stride."""
    interpreted, row_count, stride = is_interpreted(products.device), len(products), products.stride(0)
    chosen = constants(program, products.dtype, head.softcap is not None, interpreted)
    if interpreted:
        chosen["COLUMNS"] = min(COLUMNS, triton.next_power_of_2(stride))
        chosen["ROWS"] = min(triton.next_power_of_2(row_count), _INTERPRETED_TILE // chosen["COLUMNS"])
        # Without the wrapper, which would set the interpreter up again for each tile.
        chosen["LOGITS"] = chosen["LOGITS"].rewrite()
    # Rows take the grid's first axis, the only one that may pass 65,535.
    tiles = triton.cdiv(stride, chosen["COLUMNS"]) if program is softmax_gradient else 1
    run = wrapped(program, interpreted)[triton.cdiv(row_count, chosen["ROWS"]), tiles]
    arguments = chosen | arguments | {"products": products, "row_count": row_count, "stride": stride}
    arguments["inner"] = head.logit_scale / (head.temperature if head.softcap is None else head.softcap)
    arguments["outer"] = (head.softcap or 1.0) / head.temperature
    with torch.cuda.device_of(products), warnings.catch_warnings():
        # The interpreter's NumPy warns of overflow in the padding, whose values are never used.
        warnings.simplefilter("ignore", RuntimeWarning)
        run(**arguments, num_warps=WARPS)
