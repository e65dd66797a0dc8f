"""The one-pass head: each chunk's logits become gradients before the next chunk's are computed.

A training call makes three head-sized products (logits, hidden gradient, weight gradient) and recomputes nothing.
That works because a token's loss depends on its own log-prob and entropy alone, so its derivative is known as soon as
its chunk is. Subclasses supply the two passes over a chunk's logits.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ablation_kernels.interface import EntropyLossFunction, Head, HeadOutput, Kernel, TokenLossFunction, check_inputs
from ablation_kernels.products import add_product, head_products, write_hidden_gradient
from ablation_kernels.transfers import on_host, upload

# Logits in a chunk. Each chunk reads and writes the whole weight gradient, which only a tall chunk hides on a GPU.
_GPU_CHUNK_LOGITS = 2**29
_CPU_CHUNK_LOGITS = 2**25
_TILE_ROWS = 256  # a chunk is whole tiles of a matrix product
# fp16 gradients are scaled until the largest is about this, far from both underflow and overflow.
_FP16_GRADIENT_PEAK = 256

# The log-probs of some tokens, which tokens they are, and their entropy -> the gradient of the loss for those
# log-probs, and for the entropy if it depends on that.
_Upstream = Callable[[Tensor, Tensor | slice, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Chunk:
    """Some hidden states, and the tokens that they predict.

    A cell is one (state, target) entry of the chunk's logits. Several tokens can be the same cell.
    """

    states: slice  # rows of the hidden states in use
    tokens: Tensor | slice  # which of the call's tokens these are
    cell_rows: Tensor  # [cells], counted from the chunk's first state
    cell_targets: Tensor  # [cells]
    token_cells: Tensor  # [tokens]


def split(
    state_count: int, targets: Tensor, states: Tensor | None, vocabulary: int, chunk_rows: int
) -> Iterator[Chunk]:
    """Every one of the `state_count` states must predict a token."""
    edges = [*range(0, state_count, chunk_rows), state_count]
    spans = [slice(start, stop) for start, stop in pairwise(edges)]
    if states is None:
        for span in spans:
            rows = torch.arange(span.stop - span.start, device=targets.device)
            yield Chunk(span, span, rows, targets[span], rows)
        return

    # How many cells a chunk has depends on the values, so this is the host's work.
    keys, order = (on_host(states) * vocabulary + on_host(targets)).sort(stable=True)
    cells, token_cells = keys.unique_consecutive(return_inverse=True)
    edge_keys = torch.tensor(edges) * vocabulary
    token_edges, cell_edges = (torch.searchsorted(column, edge_keys).tolist() for column in (keys, cells))
    for span, (first, last), (first_cell, last_cell) in zip(
        spans, pairwise(token_edges), pairwise(cell_edges), strict=True
    ):
        own = cells[first_cell:last_cell]
        rows = own // vocabulary - span.start
        indices = order[first:last], rows, own % vocabulary, token_cells[first:last] - first_cell
        yield Chunk(span, *(upload(index, targets.device) for index in indices))


class RowStatistics(NamedTuple):
    """Each is [rows]. The log-sum-exp stays in two parts: their sum would round away digits of large logits."""

    maximum: Tensor
    log_sum: Tensor  # of exp(logits - maximum)
    entropy: Tensor


class _Sweep(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    gradients: list[Tensor | None]  # of hidden, weight and bias, in fp32 or wider


class ChunkedKernel(Kernel):
    def __init__(self, chunk_rows: int | None = None) -> None:
        """`chunk_rows` is the most hidden states whose logits exist at once. None chooses by the device."""
        if chunk_rows is not None and (type(chunk_rows) is not int or chunk_rows < 1):
            raise ValueError(f"chunk_rows must be a whole number above 0, or null, not {chunk_rows!r}.")
        self.chunk_rows = chunk_rows

    @abstractmethod
    def row_statistics(self, products: Tensor, head: Head) -> RowStatistics:
        """Reduce each row of `head.transform(products)`."""

    @abstractmethod
    def write_softmax_gradient(self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor) -> None:
        """Overwrite `products` with `factors[:, None] * softmax(logits) * head.slope(logits)`."""

    def write_tilted_gradient(
        self, products: Tensor, head: Head, rows: RowStatistics, factors: Tensor, tilts: Tensor
    ) -> None:
        """The same with `factors + tilts * (logits - rows.maximum)` as the factor, which the entropy brings."""
        raise NotImplementedError

    @property
    def differentiates_entropy(self) -> bool:
        is_written = type(self).write_tilted_gradient is not ChunkedKernel.write_tilted_gradient
        return is_written and super().differentiates_entropy

    def logprobs(self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None) -> Tensor:
        return self.logprobs_and_entropy(hidden, head, targets, states)[0]

    def logprobs_and_entropy(
        self, hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, targets, states = _used_states(hidden, head, targets, states)
        return _Logprobs.apply(hidden, head.weight, head.bias, self, head, targets, states)

    def loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: TokenLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        return self._one_pass(hidden, head, targets, lambda logprobs, tokens, _: token_loss(logprobs, tokens), states)

    def entropy_loss(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: EntropyLossFunction, states: Tensor | None = None
    ) -> HeadOutput:
        return self._one_pass(hidden, head, targets, token_loss, states)

    def _one_pass(
        self, hidden: Tensor, head: Head, targets: Tensor, token_loss: EntropyLossFunction, states: Tensor | None
    ) -> HeadOutput:
        hidden, targets, states = _used_states(hidden, head, targets, states)
        inputs = hidden, head.weight, head.bias
        needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]

        def upstream(logprobs: Tensor, tokens: Tensor | slice, entropy: Tensor) -> tuple[Tensor, Tensor | None]:
            with torch.enable_grad():
                leaves = logprobs.detach().requires_grad_(), entropy.detach().requires_grad_()
                loss = token_loss(leaves[0], tokens, leaves[1]).sum()
                of_logprobs, of_entropy = torch.autograd.grad(loss, leaves, allow_unused=True)
            return torch.zeros_like(logprobs) if of_logprobs is None else of_logprobs, of_entropy

        with torch.no_grad():
            sweep = self._sweep(hidden, head, targets, states, upstream, needed)
            loss = token_loss(sweep.logprobs, slice(None), sweep.entropy).sum()
        return HeadOutput(_KnownGradients.apply(*inputs, loss, sweep.gradients), sweep.logprobs, sweep.entropy)

    def _sweep(
        self,
        hidden: Tensor,
        head: Head,
        targets: Tensor,
        states: Tensor | None,
        upstream: _Upstream | None = None,
        needed: Sequence[bool] = (False, False, False),
    ) -> _Sweep:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        weight = head.weight.to(hidden.dtype)
        bias = None if head.bias is None else head.bias.to(hidden.dtype)
        vocabulary, chunk_rows = len(weight), self._rows_in_chunk(hidden, len(weight))
        logprobs, entropy = (hidden.new_empty(len(targets), dtype=wide) for _ in range(2))
        # The first chunk overwrites the weight gradient, which saves a pass over it.
        allocate = hidden.new_empty if len(hidden) else hidden.new_zeros
        hidden_grad = allocate(hidden.shape, dtype=wide) if needed[0] else None
        weight_grad = allocate(weight.shape, dtype=wide) if needed[1] else None
        bias_grad = hidden.new_zeros(vocabulary, dtype=wide) if needed[2] else None

        def pass_over(chunk: Chunk) -> None:  # a function, so that a chunk's logits are freed before the next's exist
            own = hidden[chunk.states]
            products = head_products(own, weight, bias)
            rows = self.row_statistics(products, head)
            cell_logits = head.transform(products[chunk.cell_rows, chunk.cell_targets])
            cell_logprobs = cell_logits - rows.maximum[chunk.cell_rows] - rows.log_sum[chunk.cell_rows]
            logprobs[chunk.tokens] = own_logprobs = cell_logprobs[chunk.token_cells]
            token_rows = chunk.cell_rows[chunk.token_cells]
            entropy[chunk.tokens] = own_entropy = rows.entropy[token_rows]
            if upstream is None or not any(needed):
                return

            token_grads, entropy_grads = upstream(own_logprobs, chunk.tokens, own_entropy)
            cell_grads = _sum_by(chunk.token_cells, token_grads, len(cell_logits))
            entropy_grads = None if entropy_grads is None else _sum_by(token_rows, entropy_grads, len(products))
            gain = _fp16_gain(cell_grads, entropy_grads) if hidden.dtype == torch.float16 else 1.0
            gained = cell_grads * gain, None if entropy_grads is None else entropy_grads * gain
            self._write_gradient(products, head, chunk, rows, cell_logits, cell_logprobs, *gained)
            if hidden_grad is not None:
                write_hidden_gradient(hidden_grad[chunk.states], products, weight, scale=1 / gain)
            if weight_grad is not None:
                add_product(weight_grad, products.T, own, keep=chunk.states.start > 0, scale=1 / gain)
            if bias_grad is not None:
                bias_grad.add_(products.sum(0, dtype=wide), alpha=1 / gain)

        for chunk in split(len(hidden), targets, states, vocabulary, chunk_rows):
            pass_over(chunk)
        return _Sweep(logprobs, entropy, [hidden_grad, weight_grad, bias_grad])

    def _write_gradient(
        self,
        products: Tensor,
        head: Head,
        chunk: Chunk,
        rows: RowStatistics,
        cell_logits: Tensor,
        cell_logprobs: Tensor,
        cell_grads: Tensor,
        entropy_grads: Tensor | None,
    ) -> None:
        row_grads = _sum_by(chunk.cell_rows, cell_grads, len(products))
        pull = row_grads[chunk.cell_rows]
        if entropy_grads is None:
            self.write_softmax_gradient(products, head, rows, -row_grads)
        else:  # the entropy's derivative for a logit is -p (log p + entropy)
            factors = -row_grads - entropy_grads * (rows.entropy - rows.log_sum)
            self.write_tilted_gradient(products, head, rows, factors, -entropy_grads)
            pull = pull + entropy_grads[chunk.cell_rows] * (cell_logprobs + rows.entropy[chunk.cell_rows])
        # At a likely target the two terms nearly cancel, so they meet before anything is rounded.
        at_targets = (cell_grads - pull * cell_logprobs.exp()) * head.slope(cell_logits)
        products[chunk.cell_rows, chunk.cell_targets] = at_targets.to(products.dtype)

    def _rows_in_chunk(self, hidden: Tensor, vocabulary: int) -> int:
        budget = _GPU_CHUNK_LOGITS if hidden.is_cuda else _CPU_CHUNK_LOGITS
        return self.chunk_rows or max(1, budget // vocabulary // _TILE_ROWS) * _TILE_ROWS


class _KnownGradients(torch.autograd.Function):
    """Hands autograd a loss whose gradients were computed with it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Tensor, gradients: list) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Unscaled, the weight gradient becomes `.grad` without a copy.
        unscaled = bool(on_host(upstream) == 1)
        return *(grad if grad is None or unscaled else grad * upstream for grad in ctx.saved_tensors), None, None


class _Logprobs(torch.autograd.Function):
    """Log-probs and entropy for a caller whose gradient comes later, so the backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kernel: ChunkedKernel,
        head: Head,
        targets: Tensor,
        states: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias, targets, states)
        ctx.set_materialize_grads(False)
        ctx.kernel, ctx.head = kernel, head
        return kernel._sweep(hidden, head, targets, states)[:2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, states = ctx.saved_tensors
        head = replace(ctx.head, weight=weight, bias=bias)

        def upstream(logprobs: Tensor, tokens: Tensor | slice, _: Tensor) -> tuple[Tensor, Tensor | None]:
            token_grads = torch.zeros_like(logprobs) if of_logprobs is None else of_logprobs[tokens]
            return token_grads, None if of_entropy is None else of_entropy[tokens]

        sweep = ctx.kernel._sweep(hidden, head, targets, states, upstream, ctx.needs_input_grad[:3])
        return *sweep.gradients, None, None, None, None


def _used_states(
    hidden: Tensor, head: Head, targets: Tensor, states: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drop the rows of `hidden` that predict nothing."""
    check_inputs(hidden, head, targets, states)
    if states is not None:
        used, states = (upload(index, hidden.device) for index in on_host(states).unique(return_inverse=True))
        if len(used) < len(hidden):
            hidden = hidden.index_select(0, used)
    return hidden, targets.long(), states


def _sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    # Unlike index_add, this adds in a fixed order on a GPU.
    return values.new_zeros(size).index_put_((index,), values, accumulate=True)


def _fp16_gain(*gradients: Tensor | None) -> float:
    """A power of two, so that scaling by it and back is exact."""
    exponent = math.frexp(max(float(part.abs().max()) for part in gradients if part is not None))[1]
    return _FP16_GRADIENT_PEAK / 2.0 ** max(exponent, -100)
