"""The sizes that training will reach, and an account of those that a gate reached."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ablation.config import RunConfig
from ablation.records import Group
from ablation.training.update import token_budget

LEAST_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Sizes:
    max_tokens: int  # of a completion
    group_size: int
    rows: int  # of a step
    token_budget: int
    tokens: int  # more than any micro-batch predicts

    @classmethod
    def of(cls, configs: Sequence[RunConfig], device: torch.device) -> "Sizes":
        """The largest among `configs`."""
        max_tokens = max(config.decoding.max_tokens for config in configs)
        budget = max(token_budget(config.update, device) for config in configs)
        group_size = max(config.sampling.group_size for config in configs)
        rows = max(config.sampling.group_size * config.sampling.prompts_per_step for config in configs)
        # A pack counts equal completions once, and a kernel that needs whole groups gets them whatever the budget.
        micro_batch = min(rows * max_tokens, group_size * max(budget, max_tokens))
        return cls(
            max_tokens=max_tokens,
            group_size=group_size,
            rows=rows,
            token_budget=budget,
            tokens=max(LEAST_TOKENS, micro_batch) + 1,
        )

    def many_rows(self, length: float) -> int:
        """Whole groups of rows of this mean length, which hold a step's rows and `tokens`."""
        rows = max(self.rows, int(self.tokens / length) + 1)
        return -(-rows // self.group_size) * self.group_size


@dataclass
class Reach:
    """The largest size checked on each axis, and notes on what was not checked."""

    sizes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, **sizes: int) -> None:
        self.sizes |= {axis: max(size, self.sizes.get(axis, 0)) for axis, size in sizes.items()}

    def add_groups(self, groups: Sequence[Group]) -> None:
        lengths = [len(completion.tokens) for group in groups for completion in group.completions]
        self.add(
            prompt_tokens=max(len(group.prompt) for group in groups),
            completion_tokens=max(lengths),
            rows=len(lengths),
            batch_tokens=sum(lengths),
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def spread_ids(vocabulary: int, count: int) -> torch.Tensor:
    """The last id, the first that each narrower integer type cannot hold, and then ids from all of the vocabulary."""
    edges = [vocabulary - 1, *(2**bits for bits in (7, 8, 11, 15, 16, 17) if 2**bits < vocabulary)]
    return torch.cat([torch.tensor(edges), torch.linspace(0, vocabulary - 1, count).long()])[:count]
