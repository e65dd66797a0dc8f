"""Builds an objective, and probes one of a user's own for the rules that skipping and micro-batching rely on."""

import torch
from torch import Tensor

from ablation.config import ObjectiveConfig
from ablation.errors import require
from ablation.objective import Objective

_TOKENS, _SPLIT = 24, 7
_TOLERANCE = {"rtol": 1e-4, "atol": 1e-6, "equal_nan": True}


def build_objective(config: ObjectiveConfig, device: torch.device) -> Objective:
    objective = config.build(config)
    if type(objective) is not Objective:
        # On a copy and a random stream of its own, so that an objective with a state trains as it would have.
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            _probe(config.build(config), device)
    return objective


def _probe(objective: Objective, device: torch.device) -> None:
    name = f"objective={objective.config.name}"
    noise = torch.rand(4, _TOKENS, generator=torch.Generator().manual_seed(0)).to(device)
    logps, advantages = -3 * noise[0] - 0.5, 4 * noise[1] - 2
    old, reference = logps + noise[2] - 0.5, logps + noise[3] - 0.5

    def terms(tokens: slice, advantages: Tensor = advantages) -> Tensor:
        """[2, n]: each token's loss and its gradient."""
        own = logps[tokens].clone().requires_grad_()
        loss = objective.token_loss(
            own, advantages[tokens], old[tokens], reference[tokens] if objective.config.beta else None
        )
        require(
            isinstance(loss, Tensor) and loss.shape == own.shape,
            f"The token_loss of {name} must return one loss for each token, in the shape [N] that it is given. "
            "It sees no rows, so do not sum or average there: that is what token_weights is for.",
        )
        require(loss.requires_grad, f"The token_loss of {name} has no gradient. Do not detach `logps` everywhere.")
        return torch.stack([loss.detach(), torch.autograd.grad(loss.sum(), own)[0]])

    whole = terms(slice(None))
    parts = torch.cat([terms(slice(_SPLIT)), terms(slice(_SPLIT, None))], 1)
    is_random = not torch.allclose(whole, terms(slice(None)), **_TOLERANCE)  # type: ignore[arg-type]
    require(
        is_random or torch.allclose(whole, parts, **_TOLERANCE),  # type: ignore[arg-type]
        f"In the token_loss of {name}, a token's loss depends on the other tokens. It is called on pieces of a "
        "micro-batch, which mix rows, so the gradient would depend on how a step is split. Put means over a row or a "
        "step in token_weights, and statistics of the rewards in advantages.",
    )
    require(
        not (objective.ignores_zero_advantage and terms(slice(None), torch.zeros_like(advantages))[1].any()),
        f"{name} says ignores_zero_advantage, and has a gradient at an advantage of 0. Return False there.",
    )
