"""The fast update. It gives the dense gradient, skips rows that have none, and computes shared prefixes once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from torch import Tensor

from ablation.config import UpdateConfig
from ablation.errors import require
from ablation.loss.objective import Objective
from ablation.model.attention import own_attention
from ablation.model.layers import fast_layers
from ablation.model.policy import Policy
from ablation.model.prefix_tree import PrefixTree, shared_length, shares_prefixes, tree_hidden, uploaded
from ablation.records import Tokens
from ablation.training.batch import Batch
from ablation.training.dense import dense_hidden
from ablation.training.update import Update
from ablation_kernels import Kernel
from ablation_kernels.transfers import on_host

# A token's linear layers cost about as much as attending to this many keys for each unit of the model's width.
_KEYS_PER_WIDTH = 6
# Gathered and masked attention costs about this much more than plain causal attention, pair for pair.
_TREE_PENALTY = 1.5


class PackedUpdate(Update):
    def __init__(
        self, policy: Policy, kernel: Kernel, objective: Objective, config: UpdateConfig, temperature: float
    ) -> None:
        super().__init__(policy, kernel, objective, config, temperature)
        require(
            shares_prefixes(policy),
            f"update=packed cannot reproduce the attention of this {policy.architecture.model_type} model. "
            "Use update=dense.",
        )
        self._tree: PrefixTree | None = None

    def micro_batches(self, batch: Batch, training: bool) -> list[list[int]]:
        """Fill each pack with whole groups where they fit, counting a shared prefix once."""
        packs: list[list[int]] = []
        size = 0
        for unit in self._units(batch, training):
            inputs = [batch.inputs(row) for row in unit]
            added = _distinct_prefixes(inputs)
            shared = shared_length(batch.inputs(packs[-1][-1]), inputs[0]) if packs else 0
            if packs and size + added - shared <= self.token_budget:
                packs[-1] += unit
                size += added - shared
            else:
                packs.append(unit)
                size = added
        return packs

    def _units(self, batch: Batch, training: bool) -> Iterator[list[int]]:
        """The rows that need work, in runs that go into one pack together. Runs that share a prefix are adjacent."""
        needed = on_host(batch.loss.mask).any(1)
        if training and self.objective.may_skip_rows:
            needed &= on_host(batch.loss.advantages) != 0
        is_needed = needed.tolist()
        for group in sorted(batch.groups(), key=lambda group: batch.prompts[group[0]]):
            rows = sorted((row for row in group if is_needed[row]), key=batch.inputs)
            if not rows:
                continue
            if self.keeps_groups_whole:
                yield group
            elif _distinct_prefixes([batch.inputs(row) for row in rows]) <= self.token_budget:
                yield rows
            else:
                yield from ([row] for row in rows)

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        tree = PrefixTree([batch.inputs(row) for row in range(len(batch.prompts))])
        self._tree = tree if self._sharing_pays(tree) else None
        with fast_layers(self.policy), own_attention(self.policy) if self._tree else nullcontext():
            yield

    def hidden(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if self._tree is None:
            return dense_hidden(self.policy, batch), None
        rows = zip(self._tree.paths, batch.prompts, on_host(batch.loss.mask).numpy(), strict=True)
        nodes = np.concatenate([path[len(prompt) - 1 + np.flatnonzero(mask)] for path, prompt, mask in rows])
        used, states = (uploaded(part, self.policy.device) for part in np.unique(nodes, return_inverse=True))
        return tree_hidden(self.policy, self._tree, wanted=used), states

    def _sharing_pays(self, tree: PrefixTree) -> bool:
        token_cost = _KEYS_PER_WIDTH * self.policy.architecture.hidden_size
        tree_pairs = sum(len(block.queries) * len(block.keys) for block in tree.blocks())
        width = max(map(len, tree.paths))
        padded_tokens = len(tree.paths) * width
        # Padded rows may not outgrow the budget that the pack was sized to, or memory would.
        if padded_tokens > max(self.token_budget, len(tree)):
            return True
        return len(tree) * token_cost + _TREE_PENALTY * tree_pairs < padded_tokens * (token_cost + width / 2)


def _distinct_prefixes(sequences: list[Tokens]) -> int:
    """At least the size of the sequences' prefix tree, and exactly that if they are sorted."""
    return sum(map(len, sequences)) - sum(map(shared_length, sequences, sequences[1:]))
