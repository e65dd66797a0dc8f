"""What a rollout's optimizer steps show of themselves: KL, clipping and the gap to the engine."""

import torch

from ablation.loss.batch import LossBatch
from ablation.loss.objective import Objective, kl_estimate
from ablation.loss.tally import Tally
from ablation.training.update import UpdateOutput


def observe(tally: Tally, objective: Objective, batch: LossBatch, output: UpdateOutput, is_first_pass: bool) -> None:
    """Adds one optimizer step on one rank. Only the first pass over a rollout counts for the entropy and the KL."""
    computed, logprobs = output.computed, output.logprobs
    tokens = computed.sum()
    if is_first_pass and output.entropy is not None:
        tally.add("entropy", output.entropy * tokens, tokens)
    if is_first_pass and batch.ref_logps is not None:
        tally.add("kl", kl_estimate(logprobs, batch.ref_logps).where(computed, 0).sum(), tokens)
    clipped: torch.Tensor | float = 0.0
    if batch.old_logps is not None:
        tally.add("update_kl", kl_estimate(batch.old_logps, logprobs).where(computed, 0).sum(), tokens)
        ratios = objective.ratios_to_clip((logprobs - batch.old_logps).where(computed, 0), computed)
        (low, high), advantages = objective.config.ratio_bounds, batch.advantages[:, None]
        clipped = ((((ratios < low) & (advantages < 0)) | ((ratios > high) & (advantages > 0))) & computed).sum()
    if not objective.has_own_loss:  # which may clip by another rule
        tally.add("clip_fraction", clipped, batch.mask.sum())  # a skipped row has no advantage, and so is never clipped


def observe_gap(tally: Tally, batch: LossBatch, logprobs: torch.Tensor, computed: torch.Tensor) -> None:
    """`logprobs` are those of the weights that sampled."""
    if batch.engine_logps is not None:
        tally.add("logprob_gap", (batch.engine_logps - logprobs).abs().where(computed, 0).sum(), computed.sum())
