"""The fast engine. It samples the same distribution as `generate`.

Prompts are prefilled as one tree, so a shared template is computed once. A CPU then decodes each distinct prefix once
(`branches`), and a GPU replays one captured step (`fixed_loop`). From the same logits, both draw the same tokens.
"""

from collections.abc import Sequence

import torch

from ablation.config import DecodingConfig
from ablation.config.options import ForkedOption
from ablation.errors import require
from ablation.model.policy import Policy
from ablation.model.prefix_tree import cached_values, shares_prefixes
from ablation.records import Completion, Tokens
from ablation.rollout.branches import Branching
from ablation.rollout.engine import Rollout
from ablation.rollout.fixed_loop import FixedLoop, cache_length


class ForkedRollout(Rollout):
    def __init__(
        self,
        policy: Policy,
        decoding: DecodingConfig,
        seed: int,
        max_rows: int = ForkedOption.max_rows,
        cache_gb: float | None = None,
        fixed_step: bool | None = None,
        capture: bool = ForkedOption.capture,
    ) -> None:
        super().__init__(policy, decoding, seed)
        ForkedOption(max_rows=max_rows, cache_gb=cache_gb)  # checks them, for a subclass too
        require(
            shares_prefixes(policy),
            f"rollout=forked cannot reproduce the attention of this {policy.architecture.model_type} model. "
            "Use rollout=transformers.",
        )
        parts = policy, policy.head(decoding.temperature), decoding, self.stop_rule
        is_fixed = policy.device.type == "cuda" if fixed_step is None else fixed_step
        self._loop = FixedLoop(*parts, capture) if is_fixed else Branching(*parts)
        self._max_rows, self._cache_gb = max_rows, cache_gb

    def sample(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        return self._generate(prompts, samples, seed, greedy=False)

    def sample_with_greedy(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        """As `sample`, with each prompt's greedy completion last."""
        return self._generate(prompts, samples + 1, seed, greedy=True)

    def _generate(self, prompts: Sequence[Tokens], samples: int, seed: int, greedy: bool) -> list[list[Completion]]:
        if not prompts:
            return []
        fitting = self._rows_that_fit(cache_length(prompts, self.decoding.max_tokens))
        rows = max(samples, min(len(prompts) * samples, self._max_rows, fitting))
        return self._loop.generate(prompts, samples, seed, greedy, rows)

    def _rows_that_fit(self, length: int) -> int:
        device = self.policy.device
        row_bytes = cached_values(self.policy) * length * self.policy.precision.itemsize
        if self._cache_gb is None and device.type == "cuda":
            # What torch has cached is free to this process too.
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return (torch.cuda.mem_get_info(device)[0] + cached) // 2 // row_bytes
        return int((self._cache_gb or ForkedOption.cpu_cache_gb) * 2**30 // row_bytes)
