"""Keys and values for a CPU in fp32, where attention is limited by reading them: each prompt is held and read once.

A slot holds only the tokens that its branch has drawn. The queries of all a prompt's branches meet the prompt in one
product, and their own tokens in another.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from ablation.model.attention import Attention, Scoring, as_bias
from ablation.model.prefix_tree import PrefixTree, TreeAttention, padded

# Finished prompts are dropped once they are this share of those held, since dropping copies the rest.
_MOST_IDLE = 0.25


class GroupCache:
    """It is used as `SlotCache` is."""

    def __init__(self, slots: int, new_tokens: int) -> None:
        self._room = new_tokens
        self._prompts: list[list[Tensor]] = []  # each layer's keys and values: [prompts, kv heads, longest, D]
        self._drawn: list[list[Tensor]] = []  # the same of the slots: [slots, kv heads, new tokens, D]
        self._lengths = np.empty(0, np.int64)  # of the prompts
        self._owners = np.zeros(slots, np.int64)  # the prompt of each slot

    def prefill(self, tree: PrefixTree, first_slot: int) -> Attention:
        """Attention over a tree of prompts that gives each prompt a slot, from `first_slot` on."""
        self._drop_finished(first_slot)
        cpu, layers = torch.device("cpu"), count()
        attend, paths = TreeAttention(tree, cpu), padded(tree.paths, cpu)
        self._owners[first_slot : first_slot + len(paths)] = len(self._lengths) + np.arange(len(paths))
        self._lengths = np.append(self._lengths, [len(path) for path in tree.paths])

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer, sources = next(layers), (key, value)
            new = [source[0].transpose(0, 1).index_select(0, paths.flatten()) for source in sources]
            new = [part.unflatten(0, paths.shape).transpose(1, 2).contiguous() for part in new]
            if layer < len(self._prompts):
                self._prompts[layer] = [_stacked(*pair) for pair in zip(self._prompts[layer], new, strict=True)]
            else:
                self._prompts.append(new)
                # Zeros, since a masked NaN would still spoil the sum.
                slots = len(self._owners)
                self._drawn.append([part.new_zeros(slots, part.shape[1], self._room, part.shape[3]) for part in new])
            return attend(query, key, value, scoring)

        return attention

    def decode(self, positions: list[int]) -> Attention:
        """Attention for one new token in each of the first slots, at these positions."""
        if len(set(self._owners[: len(positions)].tolist())) <= (1 - _MOST_IDLE) * len(self._lengths):
            self._drop_finished(len(positions))
        owners, layers = self._owners[: len(positions)], zip(self._prompts, self._drawn, strict=True)
        steps: dict[tuple, _Step] = {}

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            kind = query.shape[1], key.shape[1], scoring.window
            if kind not in steps:
                steps[kind] = _Step(np.array(positions), owners, self._lengths, self._room, *kind)
            return steps[kind].attend(query, key, value, scoring, *next(layers))

        return attention

    def copy(self, moves: dict[int, int], length: int) -> None:
        """Give each slot in `moves` what its source held before any move, of a row's first `length` tokens."""
        if not moves:
            return
        targets, sources = list(moves), list(moves.values())
        self._owners[targets] = self._owners[sources]
        if drawn := min(self._room, length - int(self._lengths[self._owners[targets]].min())):
            target_index, source_index = torch.tensor(targets), torch.tensor(sources)
            for layer in self._drawn:
                for stored in layer:
                    filled = stored[:, :, :drawn]
                    filled.index_copy_(0, target_index, filled.index_select(0, source_index))

    def _drop_finished(self, live: int) -> None:
        kept, self._owners[:live] = np.unique(self._owners[:live], return_inverse=True)
        if len(kept) < len(self._lengths):
            self._lengths = self._lengths[kept]
            for layer in self._prompts:
                layer[:] = [part[:, :, : self._lengths.max(initial=0)][torch.from_numpy(kept)] for part in layer]


class _Step:
    """The indices of one decoding step, which all layers of one shape share. A unit is one kv head of one slot."""

    def __init__(
        self,
        positions: np.ndarray,
        owners: np.ndarray,
        lengths: np.ndarray,
        room: int,
        heads: int,
        kv_heads: int,
        window: int | None,
    ) -> None:
        newest = positions - lengths[owners]
        self._longest, self._drawn, self._sharing = int(lengths.max()), int(newest.max()) + 1, heads // kv_heads
        self._units = units = len(positions) * kv_heads
        self._written = torch.from_numpy(np.arange(units) * room + newest.repeat(kv_heads))

        # In the product with the prompts, each has places for as many slots as the prompt with the most.
        order, ranks = owners.argsort(kind="stable"), np.empty_like(owners)
        ranks[order] = np.arange(len(owners)) - owners[order].searchsorted(owners[order])
        width = ranks.max() + 1
        places = ((owners[:, None] * kv_heads + np.arange(kv_heads)) * width + ranks[:, None]).ravel()
        occupants = np.zeros(len(lengths) * kv_heads * width, np.int64)
        occupants[places] = np.arange(units)
        self._places, self._occupants = torch.from_numpy(places), torch.from_numpy(occupants)

        in_prompt = np.arange(self._longest)
        to_prompt = np.where(in_prompt < lengths[owners, None], positions[:, None] - in_prompt, -1)
        distances = np.concatenate([to_prompt, newest[:, None] - np.arange(self._drawn)], 1).repeat(kv_heads, 0)
        self._bias = as_bias(
            torch.from_numpy((distances >= 0) & (distances < (window or np.inf)))[:, None], torch.float32
        )

        starts = (torch.arange(units) * room).repeat_interleave(self._sharing)
        self._bags = (starts[:, None] + torch.arange(self._drawn)).flatten()
        self._bag_starts = torch.arange(len(starts)) * self._drawn

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        prompts: Sequence[Tensor],
        drawn: Sequence[Tensor],
    ) -> Tensor:
        keys, values = drawn[0].flatten(0, 2), drawn[1].flatten(0, 2)
        keys.index_copy_(0, self._written, key.reshape(self._units, -1))
        values.index_copy_(0, self._written, value.reshape(self._units, -1))
        slots, query = query.shape[0], query.reshape(self._units, self._sharing, -1)
        own_keys = drawn[0].flatten(0, 1)[: self._units, : self._drawn]
        scores = torch.cat([self._times_prompts(query, prompts[0].mT), torch.bmm(query, own_keys.mT)], 2)
        scale = scoring.scale
        if scoring.softcap is not None:
            scores, scale = scores.mul_(scale / scoring.softcap).tanh_(), scoring.softcap
        weights = torch.add(self._bias, scores, alpha=scale).softmax(2)
        on_prompt, on_drawn = weights.split_with_sizes([self._longest, self._drawn], 2)
        # A weighted sum of rows, which is twice as fast as so many thin products.
        own = torch.embedding_bag(values, self._bags, self._bag_starts, per_sample_weights=on_drawn.flatten())[0]
        return self._times_prompts(on_prompt, prompts[1]).view_as(own).add_(own).view(slots, 1, -1, own.shape[1])

    def _times_prompts(self, left: Tensor, right: Tensor) -> Tensor:
        """Each unit of `left` [units, sharing, K] times its prompt's head of `right` [prompts, kv heads, K, N]."""
        right = right.flatten(0, 1)
        products = torch.bmm(left.index_select(0, self._occupants).view(right.shape[0], -1, right.shape[1]), right)
        return products.view(-1, self._sharing, right.shape[2]).index_select(0, self._places)


def _stacked(old: Tensor, new: Tensor) -> Tensor:
    longest = max(old.shape[2], new.shape[2])
    return torch.cat([nn.functional.pad(part, (0, 0, 0, longest - part.shape[2])) for part in (old, new)])
