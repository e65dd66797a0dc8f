"""The GRPO objective, written once: advantages, per-token weights, and a loss for each token or row.

The loss of a step is `sum(weights * token_loss)`. The weights hold every denominator and are fixed on the whole
step's batch, so skipping, packing, micro-batching and sharding only choose where each term is computed.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ablation.config import ObjectiveConfig
from ablation.config.defaults import option_keys, option_names
from ablation.errors import UsageError, require, suggest
from ablation.loss.batch import LossBatch
from ablation_kernels.transfers import on_host, upload

STD_EPSILON = 1e-4

_file_of = cache(option_keys)  # `policy_loss` may be called in every step

_OFFERED = ("entropy", "lengths", "corrections")
_ALWAYS_GIVEN = 5  # self, logps, advantages, old_logps and ref_logps


def kl_estimate(logps: Tensor, other_logps: Tensor) -> Tensor:
    """Of KL(policy, other), from tokens that the policy drew. It is never negative."""
    gap = other_logps - logps
    return torch.expm1(gap) - gap


class Objective:
    """For one of your own, override `advantages`, `token_weights`, and `token_loss` or `sequence_loss`."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config

    @classmethod
    def named(cls, name: str, **settings: Any) -> "Objective":
        """The option in `conf/objective/`, with other `settings` of its keys, for callers without Hydra."""
        try:
            config = ObjectiveConfig.of_file(name, _file_of("objective", name), settings)
        except OSError:
            raise UsageError(f"There is no objective '{name}'. {suggest(name, option_names('objective'))}") from None
        return cls(config) if config.is_shipped else config.build(config)

    def advantages(self, rewards: Tensor) -> Tensor:
        """[groups, G] -> [groups, G]."""
        # Measured from the first reward, equal rewards are exact zeros, whatever their mean rounds to.
        shifted = rewards - rewards[:, :1]
        centred = shifted - shifted.mean(1, keepdim=True)
        if self.config.leave_one_out:
            centred = centred * (rewards.shape[1] / (rewards.shape[1] - 1))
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

    def token_loss(self, logps: Tensor, advantages: Tensor, old_logps: Tensor, ref_logps: Tensor | None) -> Any:
        """All [N]. Each token's loss must depend on that token alone: kernels call this chunk by chunk.

        An override may also name `entropy` and `lengths`, both [N], and may return `(loss, {name: metric [N]})`.
        """
        log_ratio = logps - old_logps
        return self._with_kl(self._surrogate(log_ratio.exp(), advantages, logps), logps, log_ratio, ref_logps)

    def sequence_loss(
        self,
        logps: Tensor,
        advantages: Tensor,
        old_logps: Tensor,
        ref_logps: Tensor | None,
        mask: Tensor,
        corrections: Tensor | None = None,
    ) -> Any:
        """Whole rows [B, T], which are 0 outside the mask, and advantages [B] -> a loss [B, T] or [B].

        Each row's loss must depend on that row alone. An override may name `entropy` [B, T], `lengths` [B] and
        `corrections` [B, T] (those of `importance_cap`, or None), and may return metrics as `token_loss` does.
        """
        advantages = advantages[:, None] if corrections is None else advantages[:, None] * corrections
        log_ratio = logps - old_logps
        loss = self._surrogate(self.ratios_to_clip(log_ratio, mask), advantages, logps)
        return self._with_kl(loss, logps, log_ratio, ref_logps)

    def ratios_to_clip(self, log_ratio: Tensor, mask: Tensor) -> Tensor:
        """Log-ratios [B, T], which are 0 outside the mask -> the tokens' ratios [B, T], or the rows' [B, 1]."""
        if self.config.ratio_level != "token":
            log_ratio = log_ratio.sum(1, keepdim=True)
        if self.config.ratio_level == "sequence":
            log_ratio = log_ratio / mask.sum(1, keepdim=True).clamp(min=1)
        return log_ratio.exp()

    def _surrogate(self, ratio: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        clipped = ratio.clamp(*self.config.ratio_bounds)
        if self.config.surrogate == "cispo":
            return -clipped.detach() * advantages * logps
        return -torch.minimum(ratio * advantages, clipped * advantages)

    def _with_kl(self, loss: Tensor, logps: Tensor, log_ratio: Tensor, ref_logps: Tensor | None) -> Tensor:
        if ref_logps is None or self.config.kl_form == "reward":
            return loss
        kl = kl_estimate(logps, ref_logps)
        return loss + self.config.beta * (kl * log_ratio.exp() if self.config.kl_form == "weighted" else kl)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Objective, method)

    @property
    def has_own_loss(self) -> bool:
        return self.overrides("token_loss") or self.overrides("sequence_loss")

    @property
    def ignores_zero_advantage(self) -> bool:
        """Whether a row with advantage 0 has no gradient. An overridden loss has to say so itself."""
        has_kl_loss = self.config.beta and self.config.kl_form != "reward"
        return not (has_kl_loss or self.config.entropy_bonus or self.has_own_loss)

    @property
    def may_skip_rows(self) -> bool:
        """The entropy bonus is added to any loss, whatever that says of itself."""
        return self.ignores_zero_advantage and not self.config.entropy_bonus

    @property
    def uses_entropy(self) -> bool:
        own = type(self).sequence_loss if self.overrides("sequence_loss") else type(self).token_loss
        return bool(self.config.entropy_bonus) or "entropy" in asked_for(own)

    def needs_whole_rows(self, on_policy: bool) -> bool:
        """Whether a token's gradient depends on the rest of its row, which costs the head a second pass."""
        config = self.config
        if self.overrides("sequence_loss") or config.ratio_level == "token":
            return self.overrides("sequence_loss")
        tokens_weigh_alike = config.importance_cap is None and not self.overrides("token_weights")
        return not (on_policy and tokens_weigh_alike and config.kl_form != "weighted")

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
        """Fix the advantages and denominators of a rollout, as one optimizer step."""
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
            entropy_weights=self._entropy_weights(mask, rewards),
        )

    def minibatch(self, rollout: LossBatch, rows: Tensor) -> LossBatch:
        """Some rows as an optimizer step. As in TRL, a denominator is the rollout's, divided among its steps."""
        part = rollout.select(rows)
        weights = part.weights * (len(rollout.mask) / len(rows))
        return replace(part, weights=weights, entropy_weights=self._entropy_weights(part.mask, part.rewards))

    def with_kl_in_rewards(self, batch: LossBatch, kl: Tensor) -> LossBatch:
        """`kl` [B] sums each row's log-probs under the sampling weights, minus those under the reference model."""
        rewards = batch.rewards - self.config.beta * kl
        return replace(batch, rewards=rewards, advantages=self.advantages(rewards.view(-1, batch.group_size)).flatten())

    def _entropy_weights(self, mask: Tensor, like: Tensor) -> Tensor | None:
        """The bonus is a mean over tokens, whatever the reduction."""
        return torch.ones_like(like) / mask.sum().clamp(min=1) if self.config.entropy_bonus else None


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
    if batch.ref_logps is not None and chosen.config.kl_form == "reward":
        gaps = ((logps if old_logps is None else old_logps) - batch.ref_logps).detach().to(dtype)
        batch = chosen.with_kl_in_rewards(batch, gaps.where(batch.mask, 0).sum(1))
    return TokenLoss(chosen, batch)(batch.unmasked(logps).to(dtype), slice(None)).sum()


@cache
def asked_for(method: Callable) -> tuple[str, ...]:
    """The further arguments that an objective's `token_loss` or `sequence_loss` names."""
    return tuple(name for name in list(inspect.signature(method).parameters)[_ALWAYS_GIVEN:] if name in _OFFERED)


def loss_and_metrics(returned: Any) -> tuple[Any, dict[str, Any]]:
    has_metrics = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
    return returned if has_metrics else (returned, {})


class TokenLoss:
    """What a kernel is handed: the weighted loss of a batch's N unmasked tokens, in row-major order.

    Padding is dropped rather than multiplied by 0, so a NaN there reaches neither the loss nor the gradient.
    """

    def __init__(self, objective: Objective, batch: LossBatch) -> None:
        require(
            batch.ref_logps is not None or not objective.config.beta,
            "beta > 0 needs the reference model's log-probs: pass ref_logps.",
        )
        self._objective, self._batch = objective, batch
        self.needs_whole_rows = objective.needs_whole_rows(on_policy=batch.old_logps is None)
        kind = type(objective)
        self._asked = asked_for(kind.sequence_loss if self.needs_whole_rows else kind.token_loss)
        self._weights, self._advantages = batch.unmasked(batch.weights), batch.by_token(batch.advantages)
        self._old_logps = None if batch.old_logps is None else batch.unmasked(batch.old_logps.detach())
        self._ref_logps = None if batch.ref_logps is None else batch.unmasked(batch.ref_logps.detach())
        self._engine_logps = None
        if objective.config.importance_cap is not None and batch.engine_logps is not None:
            self._engine_logps = batch.unmasked(batch.engine_logps)
        self._lengths = None
        if "lengths" in self._asked or objective.config.ratio_level == "product":
            self._lengths = batch.by_token(batch.mask.sum(1))
        self._entropy_weights = None if batch.entropy_weights is None else batch.by_token(batch.entropy_weights)
        self.metrics: dict[str, Tensor] = {}  # each [N], filled in as the tokens are scored

    def __call__(self, logps: Tensor, tokens: Tensor | slice, entropy: Tensor | None = None) -> Tensor:
        """The log-probs [n] of the tokens that `tokens` picks -> their terms [n] of the step's loss.

        If it `needs_whole_rows`, those are all N tokens.
        """
        old_logps = logps.detach() if self._old_logps is None else self._old_logps[tokens]
        corrections = None
        if self._engine_logps is not None:
            ratio = torch.exp(old_logps - self._engine_logps[tokens])
            corrections = ratio.clamp(max=self._objective.config.importance_cap)
        if self.needs_whole_rows:
            loss, metrics = self._of_rows(logps, old_logps, entropy, corrections)
        else:
            loss, metrics = self._of_tokens(logps, tokens, old_logps, entropy, corrections)
        for name, values in metrics.items():
            kept = self.metrics.setdefault(name, torch.zeros_like(self._weights))
            kept[tokens] = _as_tensor(values, kept.device).detach().to(kept)
        terms = self._weights[tokens] * loss
        if self._entropy_weights is None or entropy is None:
            return terms
        return terms - self._objective.config.entropy_bonus * self._entropy_weights[tokens] * entropy

    def _of_tokens(
        self, logps: Tensor, tokens: Tensor | slice, old: Tensor, entropy: Tensor | None, corrections: Tensor | None
    ) -> tuple[Tensor, dict[str, Any]]:
        advantages = self._advantages[tokens] if corrections is None else self._advantages[tokens] * corrections
        ref_logps = None if self._ref_logps is None else self._ref_logps[tokens]
        lengths = None if self._lengths is None else self._lengths[tokens]
        if self._objective.config.ratio_level == "product" and lengths is not None:
            # On policy a row's ratio is 1. Each of its tokens' terms holds that ratio, and so every token's slope.
            old = logps - lengths * (logps - old)
        offered = {"entropy": entropy, "lengths": lengths, "corrections": corrections}
        extras: dict[str, Any] = {name: offered[name] for name in self._asked}
        return loss_and_metrics(self._objective.token_loss(logps, advantages, old, ref_logps, **extras))

    def _of_rows(
        self, logps: Tensor, old: Tensor, entropy: Tensor | None, corrections: Tensor | None
    ) -> tuple[Tensor, dict[str, Any]]:
        device, host_mask = self._batch.mask.device, on_host(self._batch.mask)
        live = host_mask.any(1).nonzero()[:, 0]
        mask, cells = upload(host_mask[live], device), tuple(upload(host_mask[live].nonzero().T, device))

        def padded(values: Tensor | None) -> Any:
            return None if values is None else values.new_zeros(mask.shape).index_put(cells, values)

        def by_token(values: Any) -> Tensor:
            values = _as_tensor(values, device)
            return (values[:, None] if values.ndim == 1 else values).expand_as(mask)[cells]

        offered = {"entropy": padded(entropy), "lengths": mask.sum(1), "corrections": padded(corrections)}
        given = padded(logps), self._batch.advantages[upload(live, device)], padded(old), padded(self._ref_logps), mask
        returned = self._objective.sequence_loss(*given, **{name: offered[name] for name in self._asked})
        loss, metrics = loss_and_metrics(returned)
        return by_token(loss), {name: by_token(values) for name, values in metrics.items()}


def _as_tensor(values: Any, device: torch.device) -> Tensor:
    """A metric may be a plain number."""
    values = torch.as_tensor(values)
    return upload(values, device) if values.is_cpu else values
