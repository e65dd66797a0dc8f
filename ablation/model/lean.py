"""The decoder layer of Llama and its close kin in fewer operations, for passes that bring their own attention."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ablation.model.attention import OWN_ATTENTION, Attention, Scoring
from ablation.model.policy import Policy

log = logging.getLogger(__name__)

Projection = Callable[[Tensor], Sequence[Tensor]]  # one input -> the output of each of several linear layers
Projecting = Callable[[Sequence[nn.Module]], Projection]

# By name, because other layers have the same parts and differ only on inputs that no probe would try.
_KNOWN = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_TOLERANCE = 1e-5
_PROBED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if inputs.dtype != weight.dtype:  # under autocast
        inputs = inputs.to(weight.dtype)
    if not inputs.is_cpu or inputs.element_size() < 4:  # torch has one kernel for it on a GPU, and none on a CPU
        return nn.functional.rms_norm(inputs, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _Norm.apply(inputs, weight, epsilon)
    return (inputs * _inverse_rms(inputs, epsilon)).mul_(weight)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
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


def calling(modules: Sequence[nn.Module]) -> Projection:
    return lambda inputs: [module(inputs) for module in modules]


class LeanLayer:
    """Stands in for a layer's `forward`. The last one finishes only the positions in `wanted`, if that is given."""

    def __init__(self, layer: Any, projecting: Projecting = calling, is_last: bool = False) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._stock, self._is_last = partial(type(layer).forward, layer), is_last
        self._query_key_value = projecting([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = projecting([attention.o_proj])
        self._gate_up, self._down = projecting([mlp.gate_proj, mlp.up_proj]), projecting([mlp.down_proj])
        self._first_norm, self._second_norm = (
            lean_norm(layer.input_layernorm),
            lean_norm(layer.post_attention_layernorm),
        )
        self._head_norms = (
            [lean_norm(attention.q_norm), lean_norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        )
        self._head_size, self._activation = attention.head_dim, mlp.act_fn
        window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
        self._scoring = Scoring(attention.scaling, None, window)

    def __call__(self, hidden: Tensor, *others: Any, **arguments: Any) -> Tensor:
        if "attention" not in arguments:
            return self._stock(hidden, *others, **arguments)
        attended = self._attend(hidden, arguments["attention"], *arguments["position_embeddings"])
        wanted = arguments.get("wanted") if self._is_last else None
        if wanted is None:
            return self._finish(hidden, attended)
        return hidden.index_copy(
            1, wanted, self._finish(*(all_.index_select(1, wanted) for all_ in (hidden, attended)))
        )

    def _attend(self, hidden: Tensor, attention: Attention, cos: Tensor, sin: Tensor) -> Tensor:
        shape = *hidden.shape[:2], -1, self._head_size
        query, key, value = (
            (part if part.stride(2) == 1 else part.contiguous()).view(shape)
            for part in self._query_key_value(self._first_norm(hidden))
        )
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        cos, sin = cos.unsqueeze(2), sin.narrow(2, 0, self._head_size // 2).unsqueeze(2)
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        if query.dtype != value.dtype:  # under autocast
            query, key = query.to(value.dtype), key.to(value.dtype)
        return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), self._scoring).flatten(2)

    def _finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self._out(attended)[0]
        gate, up = self._gate_up(self._second_norm(hidden))
        gate = self._activation(gate)
        return hidden + self._down(gate * up if torch.is_grad_enabled() else gate.mul_(up))[0]


def lean_layers(policy: Policy, projecting: Projecting = calling) -> dict[nn.Module, LeanLayer]:
    """The stand-in for each layer that can have one."""
    layers = list(getattr(policy.causal_lm.base_model, "layers", ()))
    if not layers or {type(layer).__name__ for layer in layers} - _KNOWN:
        return {}
    if layers[0] not in _PROBED:
        _PROBED[layers[0]] = _matches(type(layers[0]), policy.architecture)
    if not _PROBED[layers[0]]:
        return {}
    return {layer: LeanLayer(layer, projecting, layer is layers[-1]) for layer in layers if _is_as_built(layer)}


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return "forward" not in vars(module) and not any(hooks)


def _is_as_built(layer: Any) -> bool:
    """The stand-in calls none of these parts, so it would miss whatever another library did to one."""
    attention = layer.self_attn
    parts = [attention, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm]
    parts += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return all(type(part).__module__ == type(layer).__module__ and is_untouched(part) for part in parts)


def lean_norm(module: Any) -> Callable[[Tensor], Tensor]:
    return partial(rms_norm, weight=module.weight, epsilon=module.variance_epsilon)


def _matches(kind: type[nn.Module], architecture: Any) -> bool:
    """Compare on small random layers of the model's own class, which needs neither its weights nor its device."""
    small = copy.deepcopy(architecture)
    small.update(_SMALL)
    small._attn_implementation = OWN_ATTENTION
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        try:
            matches = all(_layer_matches(kind(small, index)) for index in (0, small.num_hidden_layers - 1))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            matches = False
    if not matches:
        log.warning(
            f"{kind.__name__} is not the layer that the lean one was written for, so the slower stock one runs."
        )
    return matches


def _layer_matches(layer: nn.Module) -> bool:
    for weight in layer.eval().parameters():
        weight.normal_(std=0.5)
    scorings = []

    def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(vars(scoring))
        key, value = (source.repeat_interleave(query.shape[1] // key.shape[1], 1) for source in (key, value))
        return scoring.attend(query, key, value, None).transpose(1, 2)

    hidden, angles = (
        torch.randn(2, 3, _SMALL["hidden_size"]),
        torch.randn(2, 3, _SMALL["head_dim"] // 2).repeat(1, 1, 2),
    )
    stock, lean = (
        forward(hidden, attention=attention, position_embeddings=(angles.cos(), angles.sin()))
        for forward in (layer, LeanLayer(layer))
    )
    return scorings[0] == scorings[-1] and bool((lean - stock).norm() <= _TOLERANCE * stock.norm())
