"""The GRPO objective, written once: advantages, per-token weights, and a per-token loss.

The loss of a step is `sum(weights * token_loss)`. The weights hold every denominator and are fixed on the whole
step's batch, so skipping, packing, micro-batching and sharding only choose where each term is computed.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ablation.config import ObjectiveConfig
from ablation.errors import require, suggest

STD_EPSILON = 1e-4

# The shipped options by name, for callers without Hydra. A test holds them equal to `conf/objective/`.
PRESETS: dict[str, dict] = {
    "grpo": {"std_scaling": True, "reduction": "completion"},
    "dr_grpo": {"std_scaling": False, "reduction": "max_tokens"},
    "dapo": {"std_scaling": True, "reduction": "token", "epsilon_high": 0.28},
}


@dataclass(frozen=True, kw_only=True)
class LossBatch:
    """What the loss knows of B completions, padded to T tokens. The rows of a group are adjacent."""

    mask: Tensor  # bool [B, T]: the tokens that train
    rewards: Tensor  # [B]
    advantages: Tensor  # [B]
    weights: Tensor  # [B, T], 0 outside the mask
    old_logps: Tensor | None  # [B, T]; None on policy
    ref_logps: Tensor | None  # [B, T]; None without KL
    group_size: int
    max_tokens: int
    engine_logps: Tensor | None = None  # [B, T]: what the rollout engine gave the tokens that it sampled

    def select(self, rows: Tensor) -> "LossBatch":
        """Some rows, with the whole step's advantages and denominators."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        chosen: dict[str, Any] = {name: value[rows] for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **chosen)


class Objective:
    """Subclass it and override `advantages`, `token_weights` or `token_loss` for an objective of your own."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config

    @classmethod
    def named(cls, name: str, **settings: Any) -> "Objective":
        require(name in PRESETS, f"There is no objective '{name}'. {suggest(name, PRESETS)}")
        return cls(ObjectiveConfig(target="ablation.objective.Objective", name=name, **PRESETS[name] | settings))

    def advantages(self, rewards: Tensor) -> Tensor:
        """[groups, G] -> [groups, G]."""
        # Measured from the first reward, equal rewards are exact zeros, whatever their mean rounds to.
        shifted = rewards - rewards[:, :1]
        centred = shifted - shifted.mean(1, keepdim=True)
        return centred / (shifted.std(1, keepdim=True) + STD_EPSILON) if self.config.std_scaling else centred

    def token_weights(self, mask: Tensor, max_tokens: int) -> Tensor:
        """[B, T] of 0 and 1 -> each token's share of the step's loss."""
        match self.config.reduction:
            case "completion":
                return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
            case "max_tokens":
                return mask / (len(mask) * max_tokens)
            case "token":
                return mask / mask.sum().clamp(min=1)

    def token_loss(self, logps: Tensor, advantages: Tensor, old_logps: Tensor, ref_logps: Tensor | None) -> Tensor:
        """All [N]. Each token's loss must depend on that token alone: kernels call this chunk by chunk."""
        config = self.config
        epsilon_high = config.epsilon if config.epsilon_high is None else config.epsilon_high
        ratio = torch.exp(logps - old_logps)
        loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - config.epsilon, 1 + epsilon_high) * advantages)
        if ref_logps is not None:
            gap = ref_logps - logps
            loss = loss + config.beta * (torch.expm1(gap) - gap)
        return loss

    @property
    def ignores_zero_advantage(self) -> bool:
        """Whether a row with advantage 0 has no gradient. An overridden `token_loss` has to say so itself."""
        return self.config.beta == 0 and type(self).token_loss is Objective.token_loss

    def batch(
        self,
        mask: Tensor,
        rewards: Tensor,
        *,
        group_size: int,
        max_tokens: int,
        old_logps: Tensor | None = None,
        ref_logps: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> LossBatch:
        """Fix the advantages and denominators of one optimizer step."""
        require(group_size >= 2, f"group_size must be at least 2, not {group_size}.")
        require(
            rewards.shape == mask.shape[:1] and len(rewards) % group_size == 0,
            f"Expected one reward for each of {len(mask)} rows, in whole groups of {group_size}; "
            f"got rewards of shape {tuple(rewards.shape)}.",
        )
        mask, rewards = mask.bool(), rewards.to(dtype)
        return LossBatch(
            mask=mask,
            rewards=rewards,
            advantages=self.advantages(rewards.reshape(-1, group_size)).flatten(),
            weights=self.token_weights(mask.to(dtype), max_tokens),
            old_logps=old_logps,
            ref_logps=ref_logps if self.config.beta else None,
            group_size=group_size,
            max_tokens=max_tokens,
        )


class TokenLoss:
    """The weighted loss of a batch's N unmasked tokens, in row-major order: the function that a kernel is handed.

    Padding is dropped rather than multiplied by 0, so a NaN there reaches neither the loss nor the gradient.
    """

    def __init__(self, objective: Objective, batch: LossBatch) -> None:
        require(
            batch.ref_logps is not None or not objective.config.beta,
            "beta > 0 needs the reference model's log-probs: pass ref_logps.",
        )
        self._objective = objective
        self._weights = batch.weights[batch.mask]
        self._advantages = batch.advantages[:, None].expand_as(batch.mask)[batch.mask]
        self._old_logps = None if batch.old_logps is None else batch.old_logps.detach()[batch.mask]
        self._ref_logps = None if batch.ref_logps is None else batch.ref_logps.detach()[batch.mask]
        self._engine_logps = None
        if objective.config.importance_cap is not None and batch.engine_logps is not None:
            self._engine_logps = batch.engine_logps[batch.mask]

    def __call__(self, logps: Tensor, tokens: Tensor | slice) -> Tensor:
        """The log-probs [n] of the tokens that `tokens` picks -> their terms [n] of the step's loss."""
        old_logps = logps.detach() if self._old_logps is None else self._old_logps[tokens]
        ref_logps = None if self._ref_logps is None else self._ref_logps[tokens]
        advantages = self._advantages[tokens]
        if self._engine_logps is not None:
            correction = torch.exp(old_logps - self._engine_logps[tokens])
            advantages = advantages * correction.clamp(max=self._objective.config.importance_cap)
        return self._weights[tokens] * self._objective.token_loss(logps, advantages, old_logps, ref_logps)


def policy_loss(
    logps: Tensor,
    mask: Tensor,
    rewards: Tensor,
    *,
    objective: str,
    group_size: int,
    max_tokens: int,
    old_logps: Tensor | None = None,
    ref_logps: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
) -> Tensor:
    """The scalar loss of one step, from log-probs [B, T], a mask [B, T] and rewards [B]."""
    for name, tensor in {"mask": mask, "old_logps": old_logps, "ref_logps": ref_logps}.items():
        require(tensor is None or tensor.shape == logps.shape, f"{name} must have the shape of logps, [B, T].")
    chosen = Objective.named(objective, beta=beta, epsilon=epsilon)
    dtype = torch.promote_types(logps.dtype, torch.float32)
    batch = chosen.batch(
        mask,
        rewards,
        group_size=group_size,
        max_tokens=max_tokens,
        old_logps=old_logps,
        ref_logps=ref_logps,
        dtype=dtype,
    )
    return TokenLoss(chosen, batch)(logps[batch.mask].to(dtype), slice(None)).sum()
