"""An optimizer step on the sum of the ranks' gradients, clipped."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ablation.errors import Diverged
from ablation.model.policy import Policy
from ablation.model.sharding import is_split, own_part
from ablation.training.ranks import Ranks

_CLIP_EPSILON = 1e-6  # as in `clip_grad_norm_`


def summed_gradient_norm(policy: Policy, ranks: Ranks, loss: float) -> float:
    """Leaves every rank with the whole step's gradient, or with its part of a sharded one."""
    weights = list(policy.trainable().values())
    # A step without contrast still steps the optimizer, because momentum moves the weights.
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    replicated = [gradient for gradient in gradients if not is_split(gradient)]
    ranks.add_up(replicated)
    squares = _squares(replicated)
    if parts := [own_part(gradient) for gradient in gradients if is_split(gradient)]:
        squares += sum(ranks.gather(_squares(parts)))
    norm = math.sqrt(squares)
    if not (math.isfinite(loss) and math.isfinite(norm)):
        raise Diverged(f"The loss is {loss} and the gradient's norm is {norm}.")
    return norm


def clipped_step(policy: Policy, optimizer: torch.optim.Optimizer, norm: float, max_norm: float) -> None:
    excess = (norm + _CLIP_EPSILON) / max_norm
    is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults["fused"]
    if excess > 1 and is_fused_adam and not policy.is_sharded:
        # It divides by this in its own pass, as it does for a loss scale, which saves a pass over the gradient.
        vars(optimizer)["grad_scale"] = torch.full((), excess, device=policy.device)
    elif excess > 1:
        torch._foreach_div_([own_part(weight.grad) for weight in policy.trainable().values()], excess)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)
    optimizer.zero_grad()
    policy.version += 1


def _squares(tensors: Sequence[Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm(tensors)) ** 2
