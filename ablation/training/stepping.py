"""The optimizer steps of a rollout, as a run's ranks take them together.

Every rank holds the same sampler and sees every group, so the denominators are the whole step's, and the ranks'
gradients simply add.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ablation.config import RunConfig
from ablation.errors import Diverged, require
from ablation.model.policy import Policy
from ablation.model.sharding import is_split, own_part
from ablation.training.batch import Batch
from ablation.training.ranks import Ranks
from ablation.training.update import Update, UpdateOutput, build_update

_CLIP_EPSILON = 1e-6  # as in `clip_grad_norm_`


class Stepper:
    """Build it while the policy has its base weights, since it copies the reference model from them."""

    def __init__(self, config: RunConfig, update: Update, ranks: Ranks) -> None:
        require(
            config.objective.importance_cap is None or not update.keeps_groups_whole,
            f"kernel={config.kernel.name} computes the whole loss itself, so it cannot apply "
            "objective.importance_cap. Use kernel=fused, or set the key to null.",
        )
        policy = update.policy
        self._config, self._update, self._policy, self._ranks = config, update, policy, ranks
        self._reference = None if policy.has_adapter else update
        if config.objective.beta > 0 and not (policy.has_adapter or policy.stays_still):
            self._reference = build_update(config, policy.frozen_copy())

    def minibatches(self, rollout: Batch) -> list[Batch]:
        """This rank's share of each optimizer step, with what must be scored before the weights move."""
        parts = rollout.minibatches(self._update.objective)
        return [self._scored(self._own_share(part), on_policy=index == 0) for index, part in enumerate(parts)]

    def loss_and_gradient(self, batch: Batch) -> UpdateOutput:
        """The loss is that of all ranks. The log-probs, and the gradient left in the weights, are this rank's."""
        with self._policy.together():
            output = self._update.backward(batch)
        return output._replace(loss=sum(self._ranks.gather(output.loss)))

    def step(self, optimizer: torch.optim.Optimizer, loss: float) -> float:
        """Adds up the ranks' gradients, clips the sum and steps. Returns its norm before clipping."""
        norm = _summed_gradient_norm(self._policy, self._ranks, loss)
        with self._update.stopwatch.part("optimizer"):
            _clipped_step(self._policy, optimizer, norm, self._config.optimizer.max_grad_norm)
        return norm

    def old_and_reference_logprobs(self, rollout: Batch) -> tuple[Tensor, Tensor]:
        """Of every row, on every rank. The ranks score them in shares."""
        rows = self._dealt(rollout.groups())
        own, (old, reference) = rollout.select(rows), rollout.loss.weights.new_zeros(2, *rollout.tokens.shape)
        old[rows], reference[rows] = _logprobs(self._update, own), self._reference_logprobs(own)
        self._ranks.add_up([old, reference])
        return old, reference

    def _own_share(self, batch: Batch) -> Batch:
        """Groups with contrast are dealt first, since only they cost a packed update anything."""
        if self._ranks.count == 1:
            return batch
        moves = (batch.loss.advantages != 0).tolist()
        return batch.select(self._dealt(sorted(batch.groups(), key=lambda rows: not any(moves[row] for row in rows))))

    def _dealt(self, groups: list[list[int]]) -> list[int]:
        """The rows of this rank's groups."""
        return [row for rows in groups[self._ranks.index :: self._ranks.count] for row in rows]

    def _scored(self, batch: Batch, on_policy: bool) -> Batch:
        if self._config.objective.beta and batch.loss.ref_logps is None:
            batch = batch.with_logps(ref_logps=self._reference_logprobs(batch))
        if on_policy:
            return batch.with_logps(old_logps=None)
        if batch.loss.old_logps is not None:
            return batch
        with self._policy.together():
            return batch.with_logps(old_logps=self._update.trained_logprobs(batch))

    def _reference_logprobs(self, batch: Batch) -> Tensor:
        if self._reference is not None:
            return _logprobs(self._reference, batch)
        with self._policy.model.disable_adapter():
            return _logprobs(self._update, batch)


def _logprobs(update: Update, batch: Batch) -> Tensor:
    with update.policy.together():
        return update.logprobs(batch)


def _summed_gradient_norm(policy: Policy, ranks: Ranks, loss: float) -> float:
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


def _clipped_step(policy: Policy, optimizer: torch.optim.Optimizer, norm: float, max_norm: float) -> None:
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
