"""Temporary changes to how a model's layers run. None changes what they compute."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ablation.errors import require
from ablation.model.policy import Policy
from ablation_kernels.products import onednn_linear, onednn_takes

# Up to this many rows, torch's own matrix-vector code is the fastest.
_VECTOR_ROWS = 2
# Up to this many, oneDNN is faster when it streams the weights and packs the rows than the other way round.
_FEW_ROWS = 48


@contextmanager
def _forwarding(forwards: dict[nn.Module, Callable]) -> Iterator[None]:
    # A forward that is already an attribute is another library's hook, and stays.
    ours = {module: forward for module, forward in forwards.items() if "forward" not in vars(module)}
    for module, forward in ours.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in ours:
            del vars(module)["forward"]


def recomputed_layers(policy: Policy) -> AbstractContextManager:
    """Activation checkpointing. The switch in transformers works only in training mode, which brings dropout."""
    layers = [module for module in policy.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    require(layers, "This model does not mark layers to recompute. Use update.checkpointing=false.")
    return _forwarding({layer: partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})


def fast_layers(policy: Policy) -> AbstractContextManager:
    """On a CPU in fp32, run linear layers through oneDNN, which torch's own fp32 products do not use."""
    if not onednn_takes(next(policy.model.parameters())) or policy.precision != torch.float32:
        return nullcontext()
    forwards: dict[nn.Module, Callable] = {
        layer: partial(_linear, weight=layer.weight, bias=layer.bias)
        for layer in policy.model.modules()
        if type(layer) is nn.Linear
    }
    table = policy.causal_lm.get_input_embeddings()
    if type(table) is nn.Embedding and table.weight is policy.head().weight:
        # Its few rows then go straight into the head's gradient, without a vocabulary-sized one of their own.
        forwards[table] = partial(
            nn.functional.embedding, weight=table.weight, padding_idx=table.padding_idx, sparse=True
        )
    return _forwarding(forwards)


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` for two matrices, by the fastest route. Not differentiable."""
    if not onednn_takes(rows):
        return rows @ weight.T
    if len(rows) <= _VECTOR_ROWS:
        return (weight @ rows.T).T.contiguous()
    if len(rows) <= _FEW_ROWS and weight.is_contiguous():
        return onednn_linear(weight, rows).T.contiguous()
    return onednn_linear(rows, weight)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = _Product.apply(rows, weight) if torch.is_grad_enabled() else product(rows, weight)
    output = output.view(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        upstream = upstream.contiguous()
        return (
            product(upstream, weight.T) if ctx.needs_input_grad[0] else None,
            product(upstream.T.contiguous(), rows.T) if ctx.needs_input_grad[1] else None,
        )
