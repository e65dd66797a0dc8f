"""An engine's samples under the model's own forward pass, and tests of whether they were really drawn from it.

Each test multiplies, token by token, the likelihood ratio of some wrong sampler, a rival, to the right one. For a right
sampler that product has mean 1, so it passes 1 / alpha with probability at most alpha (Ville's inequality). This holds
for any model, however confident, and for any number of tokens. A test returns its logarithm, averaged over the rivals.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ablation.config import DecodingConfig
from ablation.gate.reference import largest_error, stock_distributions
from ablation.model.policy import Policy
from ablation.records import Completion, Tokens

Sample = tuple[Tokens, Completion]  # with its prompt

_PART_LOGITS = 2**24

# Rivals draw from p^power: a temperature that is too high or too low, up to nearly greedy.
_POWERS = (0.5, 0.7, 0.85, 1.2, 1.5, 2.0, 4.0, 16.0)
# Rivals keep only the likeliest tokens. 50 is the default of transformers' `generate`.
_HIDDEN_TOP_K = (1, 20, 50)
# Rivals copy this share of their tokens from earlier samples with the same prefix.
_COPY_RATES = (0.1, 0.5, 0.9)


class Scored:
    """Token n was drawn from `distributions[rows[n]]`."""

    def __init__(self, policy: Policy, samples: Sequence[Sample], temperature: float) -> None:
        self._policy, self._temperature = policy, temperature
        self._sequences = sorted({(prompt, tuple(completion.tokens)) for prompt, completion in samples})
        # One row for each distinct prefix, which is a prompt, or a shorter prefix's row and a token.
        row_of: dict[tuple, int] = {}
        paths: dict[tuple[Tokens, Tokens], list[int]] = {}
        self._places: list[int] = []
        place = 0
        for prompt, tokens in self._sequences:
            prefix: tuple = (prompt,)
            path = paths[prompt, tokens] = []
            for token in tokens:
                if prefix not in row_of:
                    row_of[prefix] = len(row_of)
                    self._places.append(place)
                path.append(row_of[prefix])
                prefix, place = (path[-1], token), place + 1
        cells = [
            cell for prompt, row in samples for cell in zip(paths[prompt, tuple(row.tokens)], row.tokens, strict=True)
        ]
        self.rows, self.tokens = torch.tensor(cells, device=policy.device).T
        self.distributions = self._distributions(torch.float32)
        self.drawn = self.distributions[self.rows, self.tokens]
        reported = [logprob for _, completion in samples for logprob in completion.logprobs]
        self.reported = torch.tensor(reported, device=policy.device)

    @cached_property
    def trainer_error(self) -> float:
        """The largest error of these tokens' log-probs in the run's precision. In fp32 the floor stands for it."""
        if self._policy.precision == torch.float32:
            return 0.0
        return largest_error(self._distributions(self._policy.precision)[self.rows, self.tokens], self.drawn)

    def _distributions(self, dtype: torch.dtype) -> Tensor:
        # Prompt by prompt, which spares the padding.
        parts = [list(rows) for _, rows in groupby(self._sequences, key=lambda sequence: sequence[0])]
        scores = [stock_distributions(self._policy, rows, self._temperature, dtype) for rows in parts]
        return torch.cat(scores)[self._places]


def scored_in_parts(policy: Policy, samples: Sequence[Sample], temperature: float) -> Iterator[Scored]:
    longest = max(len(completion.tokens) for _, completion in samples)
    size = max(1, _PART_LOGITS // (longest * policy.architecture.vocab_size))
    return (Scored(policy, samples[start : start + size], temperature) for start in range(0, len(samples), size))


class Support(NamedTuple):
    """Each is bool [N, V]. Rounding leaves it open on which side of a top-k or top-p cut the tokens between fall."""

    surely: Tensor
    possibly: Tensor


def support(logprobs: Tensor, decoding: DecodingConfig, slack: float) -> Support:
    """What top-k and then top-p keep, if each log-prob may be off by `slack`."""
    if not decoding.top_k and decoding.top_p == 1:
        everything = torch.ones_like(logprobs, dtype=torch.bool)
        return Support(everything, everything)
    vocabulary = logprobs.shape[1]
    ranked = logprobs.topk(min(vocabulary, decoding.top_k + 1 if decoding.top_k else vocabulary)).values
    ranked = torch.nn.functional.pad(ranked, (0, 1), value=-math.inf)
    probabilities = ranked[:, : min(vocabulary, decoding.top_k or vocabulary)].double().softmax(-1)
    before = probabilities.cumsum(-1) - probabilities
    if decoding.top_k:
        # Ties at the k-th place may be kept too, and then the likelier tokens hold a smaller share.
        tied = logprobs >= ranked[:, probabilities.shape[1] - 1, None] - 2 * slack
        dilution = (ranked[:, : probabilities.shape[1]].exp().sum(-1) / (logprobs.exp() * tied).sum(-1))[:, None]
    else:
        dilution = torch.ones_like(ranked[:, :1])
    widening = math.exp(min(2 * slack, 50.0))
    fewest = (before < (decoding.top_p / widening if decoding.top_p < 1 else math.inf)).sum(-1, keepdim=True)
    most = (before * dilution <= decoding.top_p * widening).sum(-1, keepdim=True)
    return Support(logprobs > ranked.gather(1, fewest) + 2 * slack, logprobs >= ranked.gather(1, most - 1) - 2 * slack)


def against_distribution(logprobs: Tensor, rows: Tensor, tokens: Tensor) -> float:
    """Evidence that the tokens' surprisal does not match the entropy. Token n came from `logprobs[rows[n]]`."""
    drawn = logprobs[rows, tokens].double()
    ratios = [((power - 1) * drawn - (power * logprobs).logsumexp(-1)[rows]).sum() for power in _POWERS]
    likeliest = logprobs.topk(min(max(_HIDDEN_TOP_K), logprobs.shape[1])).values
    for count in _HIDDEN_TOP_K:
        cut = likeliest[:, :count][:, -1]
        mass = logprobs.where(logprobs >= cut[:, None], -math.inf).logsumexp(-1)
        ratios.append(torch.where(drawn >= cut[rows], -mass[rows].double(), -math.inf).sum())
    return _log_mean(torch.stack(ratios))


def against_independence(prefixes: Sequence[Hashable], tokens: Sequence[int], logprobs: Sequence[float]) -> float:
    """Evidence that samples copy each other. Token n followed `prefixes[n]` and had the log-prob `logprobs[n]`."""
    seen: dict[Hashable, Counter] = defaultdict(Counter)
    ratios = torch.zeros(len(_COPY_RATES), dtype=torch.float64)
    rates = torch.tensor(_COPY_RATES, dtype=torch.float64)
    for prefix, token, logprob in zip(prefixes, tokens, logprobs, strict=True):
        earlier = seen[prefix]
        if earlier:
            ratios += (1 - rates + rates * earlier[token] / earlier.total() * math.exp(min(-logprob, 700))).log()
        earlier[token] += 1
    return _log_mean(ratios)


def _log_mean(logs: Tensor) -> float:
    return max(0.0, float(logs.logsumexp(0)) - math.log(len(logs)))
