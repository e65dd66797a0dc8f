"""The matrix products that a step cannot do without, and the rate at which this machine multiplies matrices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ablation.bench.measure import interleaved_seconds
from ablation.config import ObjectiveConfig
from ablation.model.policy import Policy
from ablation.records import Group, Tokens
from ablation_kernels.products import onednn_linear, onednn_takes

_MATMUL_SIZES = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class StepCost:
    """Floating-point operations in the weight matrices, each distinct prefix counted once. Attention is left out."""

    body: int  # weights in the backbone's matrices
    head: int
    trains_weights: bool  # false with LoRA, where the large matrices get no gradient

    @classmethod
    def of(cls, policy: Policy) -> "StepCost":
        layers = [module for module in policy.causal_lm.base_model.modules() if not isinstance(module, nn.Embedding)]
        body = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1)
        return cls(body, policy.causal_lm.get_output_embeddings().weight.numel(), not policy.has_adapter)

    def rollout(self, groups: Iterable[Group]) -> int:
        """One forward pass over the groups."""
        rows = [(group.prompt, completion.tokens) for group in groups for completion in group.completions]
        nodes: dict[tuple[int, int], int] = {}
        predicting = {node for prompt, tokens in rows for node in _path(nodes, prompt + tokens[:-1])[len(prompt) - 1 :]}
        return 2 * (self.body * len(nodes) + self.head * len(predicting))

    def update(self, groups: Sequence[Group], objective: ObjectiveConfig) -> int:
        passes = objective.iterations * (3 if self.trains_weights else 2) + (objective.beta > 0)
        trained = [group for group in groups if group.has_contrast or objective.beta or objective.entropy_bonus]
        later = groups[len(groups) // objective.minibatches :]  # these are scored once before the weights move
        return passes * self.rollout(trained) + self.rollout(group for group in later if group in trained)


def _path(nodes: dict[tuple[int, int], int], tokens: Tokens) -> list[int]:
    """Add `tokens` to a tree that maps (parent, token) to a node, and return their nodes."""
    path = [-1]
    for token in tokens:
        path.append(nodes.setdefault((path[-1], token), len(nodes)))
    return path[1:]


def matmul_rate(device: torch.device, precision: torch.dtype) -> float:
    """Operations a second in the best of a few large square products, by the fastest route."""
    size = _MATMUL_SIZES[device.type]
    left, right, product = torch.randn(3, size, size, device=device, dtype=precision)
    routes = {"torch": lambda: torch.mm(left, right, out=product)}
    if onednn_takes(left):
        routes["oneDNN"] = lambda: onednn_linear(left, right)
    return 2 * size**3 / min(map(min, interleaved_seconds(routes, 10, device).values()))
