"""What a rollout and its optimizer steps show of themselves: entropy, KL, clipping and the gap to the engine.

Which rows an update skips depends on their rewards, so a mean over the others would not compare between arms.
"""

from collections.abc import Iterable, Sequence

import torch

from ablation.config import DecodingConfig
from ablation.loss.batch import LossBatch, Tally, Totals, means
from ablation.loss.objective import Objective, kl_estimate
from ablation.records import Group
from ablation.training.update import UpdateOutput


def sampled_entropy(groups: Sequence[Group], decoding: DecodingConfig) -> float | None:
    """The mean over all tokens. Without the engine's entropies, its tokens' surprisal estimates it without bias."""
    rows = [row for group in groups for row in group.completions]
    tokens = max(1, sum(len(row.tokens) for row in rows))
    if all(len(row.entropies) == len(row.tokens) for row in rows):
        return sum(sum(row.entropies) for row in rows) / tokens
    if decoding.is_unrestricted and all(len(row.logprobs) == len(row.tokens) for row in rows):
        return -sum(sum(row.logprobs) for row in rows) / tokens
    return None


def observed(totals: Iterable[Totals]) -> dict[str, float]:
    """The means over all ranks, without those that skipping has biased."""
    found = means(totals)
    whole_kl = found.pop("whole_kl", None)
    if found.pop("skipped", 0):
        found = {name: mean for name, mean in found.items() if name not in ("kl", "update_kl")}
    return found if whole_kl is None else found | {"kl": whole_kl}


def observe_whole_kl(tally: Tally, batch: LossBatch, logprobs: torch.Tensor, ref_logps: torch.Tensor) -> None:
    """For a step that scores every row under both models, whatever it then trains on."""
    tally.add("whole_kl", kl_estimate(logprobs, ref_logps).where(batch.mask, 0).sum(), batch.mask.sum())


def observe(tally: Tally, objective: Objective, batch: LossBatch, output: UpdateOutput, is_first_pass: bool) -> None:
    """Adds one optimizer step on one rank. Only the first pass over a rollout counts for the KL."""
    computed, logprobs = output.computed, output.logprobs
    tokens = computed.sum()
    tally.add("skipped", batch.mask.sum() - tokens, 1)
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
