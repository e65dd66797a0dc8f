"""Temporary changes to how a model's layers run. None changes what they compute."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ablation.errors import require
from ablation.model.policy import Policy
from ablation.model.products import decoding_linear, linear
from ablation_kernels.products import onednn_takes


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
    """For an update: on a CPU in fp32, run linear layers by their fastest route."""
    if policy.is_sharded or not _suits_onednn(policy):
        return nullcontext()
    forwards: dict[nn.Module, Callable] = {
        layer: partial(linear, weight=layer.weight, bias=layer.bias)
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


def decoding_layers(policy: Policy) -> AbstractContextManager:
    """The backbone's linear layers, made ready for a rollout."""
    if policy.is_sharded:
        return nullcontext()
    layers = [layer for layer in policy.causal_lm.base_model.modules() if type(layer) is nn.Linear]
    return _forwarding({layer: decoding_layer(policy, layer.weight, layer.bias) for layer in layers})


def decoding_layer(policy: Policy, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    if _suits_onednn(policy):
        return decoding_linear(weight, bias)
    # Autocast keeps its casts only of weights that train. Under LoRA it would cast the rest again for each token.
    cast, device = weight.to(policy.precision), weight.device.type
    return lambda inputs: nn.functional.linear(inputs, cast if torch.is_autocast_enabled(device) else weight, bias)


def _suits_onednn(policy: Policy) -> bool:
    return onednn_takes(next(policy.model.parameters())) and policy.precision == torch.float32
