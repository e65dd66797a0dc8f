"""Temporary changes to how a model's layers run. None changes what they compute."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ablation.errors import require
from ablation.model.lean import Projection, calling, is_untouched, lean_layers
from ablation.model.policy import Policy
from ablation.model.products import Affine, decoding_linears, joined, linear
from ablation_kernels.products import onednn_takes, row_major


class _Recomputed:
    def __init__(self, forward: Callable) -> None:
        self._forward = forward

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        return checkpoint(self._forward, *inputs, use_reentrant=False, **arguments)


@contextmanager
def _forwarding(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    # A forward that is already an attribute is another library's hook, and stays, unless it is our recomputation.
    before = {module: old for module, old in before.items() if old is None or isinstance(old, _Recomputed)}
    for module, old in before.items():
        vars(module)["forward"] = _Recomputed(forwards[module]) if old else forwards[module]
    try:
        yield
    finally:
        for module, old in before.items():
            del vars(module)["forward"]
            if old:
                vars(module)["forward"] = old


def recomputed_layers(policy: Policy) -> AbstractContextManager:
    """Activation checkpointing. The switch in transformers works only in training mode, which brings dropout."""
    layers = [module for module in policy.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    require(layers, "This model does not mark layers to recompute. Use update.checkpointing=false.")
    return _forwarding({layer: _Recomputed(layer.forward) for layer in layers})


def fast_layers(policy: Policy) -> AbstractContextManager:
    """For an update: lean decoder layers and, on a CPU in fp32, linear layers by their fastest route."""
    if policy.is_sharded:
        return nullcontext()
    forwards: dict[nn.Module, Callable] = {**lean_layers(policy)}
    if not _suits_onednn(policy):
        return _forwarding(forwards)
    forwards |= {
        layer: partial(linear, weight=layer.weight, bias=layer.bias)
        for layer in policy.model.modules()
        if type(layer) is nn.Linear
    }
    table = policy.causal_lm.get_input_embeddings()
    if type(table) is nn.Embedding and table.weight is policy.causal_lm.get_output_embeddings().weight:
        # Its few rows then go straight into the head's gradient, without a vocabulary-sized one of their own.
        forwards[table] = partial(
            nn.functional.embedding, weight=table.weight, padding_idx=table.padding_idx, sparse=True
        )
    return _forwarding(forwards)


def decoding_layers(policy: Policy, passes: int | None = None, rows: int | None = None) -> AbstractContextManager:
    """The backbone's layers, made ready for a rollout of up to `passes` passes, each of up to `rows` rows."""
    if policy.is_sharded:
        return nullcontext()
    linears = {layer for layer in policy.causal_lm.base_model.modules() if type(layer) is nn.Linear}

    def projecting(modules: Sequence[Any]) -> Projection:
        if not all(module in linears and is_untouched(module) for module in modules):  # such as those under LoRA
            return calling(modules)
        linears.difference_update(modules)
        return _projection(policy, [Affine(module.weight, module.bias) for module in modules], passes, rows)

    lean = lean_layers(policy, projecting)
    return _forwarding(lean | {each: decoding_layer(policy, each.weight, each.bias, passes, rows) for each in linears})


def decoding_layer(
    policy: Policy, weight: Tensor, bias: Tensor | None, passes: int | None = None, rows: int | None = None
) -> Callable[[Tensor], Tensor]:
    project = _projection(policy, [Affine(weight, bias)], passes, rows)

    def forward(inputs: Tensor) -> Tensor:
        (output,) = project(inputs)
        return output if output.is_contiguous() else row_major(output.flatten(0, -2)).view(output.shape)

    return forward


def _projection(policy: Policy, parts: list[Affine], passes: int | None, rows: int | None) -> Projection:
    if _suits_onednn(policy):
        return decoding_linears(parts, passes, rows)

    def plain(inputs: Tensor) -> Sequence[Tensor]:
        return [nn.functional.linear(inputs, *part) for part in parts]

    if parts[0].weight.dtype == policy.precision:  # joining would take room for a copy
        return plain
    # Autocast keeps its casts only of weights that train. Under LoRA it would cast the rest again for each token.
    cast, sizes, device = joined(parts, policy.precision), [len(part.weight) for part in parts], policy.device.type
    return lambda inputs: (
        nn.functional.linear(inputs, *cast).split_with_sizes(sizes, -1)
        if torch.is_autocast_enabled(device)
        else plain(inputs)
    )


def _suits_onednn(policy: Policy) -> bool:
    return onednn_takes(next(policy.model.parameters())) and policy.precision == torch.float32
