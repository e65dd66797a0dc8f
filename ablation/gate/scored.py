"""An engine's samples under the model's own forward pass."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from ablation.gate.measures import largest_error
from ablation.gate.stock import stock_distributions
from ablation.model.policy import Policy
from ablation.records import Completion, Tokens

Sample = tuple[Tokens, Completion]  # with its prompt

_PART_LOGITS = 2**24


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
