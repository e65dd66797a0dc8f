"""Draws tokens by inverting the distribution: one pass over the vocabulary serves every sample of a row."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ablation.config import DecodingConfig
from ablation.errors import Diverged

NOT_FINITE = "The model's logits are not finite."
_SPAN = 256


class Drawn(NamedTuple):
    tokens: Tensor  # [n, k]
    logprobs: Tensor  # [n, k], over the whole vocabulary
    entropies: Tensor  # [n, 1], likewise


class _Located(NamedTuple):
    entries: Tensor
    points: Tensor  # the uniforms, scaled to the sum of the weights
    ends: Tensor  # of each entry, on that scale


def prompt_uniforms(seed: int, prompt: int, max_tokens: int, samples: int, greedy: bool) -> np.ndarray:
    """[max_tokens, samples], fixed up front so that scheduling changes no draw. With `greedy`, the last sample is."""
    uniforms = np.random.default_rng([seed, prompt]).random((max_tokens, samples))
    if greedy:
        uniforms[:, -1] = -1
    return uniforms


def draw(logits: Tensor, uniforms: Tensor, decoding: DecodingConfig) -> Drawn:
    """Tempered logits [n, V] and float64 uniforms [n, k] -> k tokens for each row.

    A negative uniform asks for the most likely token.
    """
    drawn = draw_unchecked(logits, uniforms, decoding, greedy=uniforms.min().item() < 0)
    if math.isnan(drawn.logprobs.sum().item()):
        raise Diverged(NOT_FINITE)
    return drawn


def draw_unchecked(logits: Tensor, uniforms: Tensor, decoding: DecodingConfig, greedy: bool) -> Drawn:
    """`draw` that reads no value. Logits that are not finite give some token of the vocabulary, and a NaN log-prob."""
    probabilities = logits.softmax(-1)
    tokens = _invert(_restricted(probabilities, decoding), uniforms)
    if greedy:
        tokens = torch.where(uniforms < 0, logits.argmax(-1, keepdim=True), tokens)
    logprobs = probabilities.gather(1, tokens).log_()
    # The entropy is the log-sum-exp minus the mean logit, which needs no second logarithm of the whole vocabulary.
    log_sum = logits.gather(1, tokens).sub_(logprobs)[:, :1]
    mean_logit = probabilities.mul_(logits).nansum(-1, keepdim=True)  # a banned token gives 0 * -inf
    return Drawn(tokens, logprobs, (log_sum - mean_logit).clamp_(min=0))


def _restricted(probabilities: Tensor, decoding: DecodingConfig) -> Tensor:
    """Top-k, then top-p of what is left, as transformers and vLLM order them."""
    if 0 < decoding.top_k < probabilities.shape[1]:
        probabilities = probabilities * (probabilities >= probabilities.topk(decoding.top_k).values[:, -1:])
    if decoding.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        through = ranked.cumsum(-1, dtype=torch.float64)
        kept = through - ranked < decoding.top_p * through[:, -1:]
        probabilities = torch.zeros_like(probabilities).scatter_(1, order, ranked * kept)
    return probabilities


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Find the span of the vocabulary first, then the token in it: float64 sums that keep rare tokens, cheaply."""
    if (vocabulary := weights.shape[1]) <= _SPAN:
        return _locate(weights, uniforms).entries
    if vocabulary % _SPAN:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _SPAN))
    spans = weights.unflatten(1, (-1, _SPAN))
    span, points, ends = _locate(spans.sum(-1), uniforms)
    low, high = torch.nn.functional.pad(ends, (1, 0)).gather(1, span), ends.gather(1, span)
    within = (points - low) / (high - low)  # a uniform again
    offset = _locate(spans[torch.arange(len(spans), device=span.device)[:, None], span], within[..., None]).entries
    return (span * _SPAN + offset[..., 0]).clamp_(max=vocabulary - 1)


def _locate(weights: Tensor, uniforms: Tensor) -> _Located:
    """The entry that each uniform falls in, never one of weight 0."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = uniforms.clamp(0.0, 1 - 2**-50).mul_(ends[..., -1:])
    # Only NaN needs the clamp. On a GPU, an index out of range would end the process.
    return _Located(torch.searchsorted(ends, points, right=True).clamp_(max=weights.shape[-1] - 1), points, ends)
