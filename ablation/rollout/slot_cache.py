"""Keys and values in fixed slots, one for each distinct prefix being decoded."""

from itertools import count

import numpy as np
import torch
from torch import Tensor

from ablation.model.attention import Attention, Scoring
from ablation.model.prefix_tree import PrefixTree, TreeAttention, padded, uploaded


class SlotCache:
    """A token is written in place.

    A slot is copied only when its samples part ways, or to close the gap that a finished one leaves, so that the live
    slots are always the first ones.
    """

    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self._slots, self._length, self._device = slots, length, device
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, kv heads, length, D]

    def prefill(self, tree: PrefixTree, first_slot: int) -> Attention:
        """Attention over a tree of prompts that leaves each prompt in a slot, from `first_slot` on."""
        attend, layers = TreeAttention(tree, self._device), count()
        paths = padded(tree.paths, self._device)

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = next(layers)
            if layer == len(self._layers):
                # Zeros, since a masked NaN would still spoil the sum.
                self._layers.append(
                    [new.new_zeros(self._slots, new.shape[1], self._length, new.shape[3]) for new in (key, value)]
                )
            for stored, new in zip(self._layers[layer], (key, value), strict=True):
                stored[first_slot : first_slot + len(paths), :, : paths.shape[1]] = new[0][:, paths].transpose(0, 1)
            return attend(query, key, value, scoring)

        return attention

    def decode(self, positions: list[int]) -> Attention:
        """Attention for one new token in each of the first slots, at these positions."""
        live, length, layers = len(positions), max(positions) + 1, iter(self._layers)
        at = np.array(positions).reshape(-1, 1, 1, 1)
        distances, written = at - np.arange(length), uploaded(at, self._device)
        biases: dict[int | None, Tensor] = {}

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            keys, values = (
                stored[:live, :, :length].scatter_(2, written.expand_as(new), new)
                for stored, new in zip(next(layers), (key, value), strict=True)
            )
            if scoring.window not in biases:
                visible = (distances >= 0) & (distances < (scoring.window or length))
                biases[scoring.window] = torch.from_numpy(np.where(visible, 0, -np.inf)).to(query)
            # The query heads that share a key head become more queries of that head.
            query = query.reshape(live, key.shape[1], -1, query.shape[3])
            output = scoring.attend(query, keys, values, biases[scoring.window])
            return output.reshape(live, 1, -1, output.shape[3])

        return attention

    def copy(self, moves: dict[int, int], length: int) -> None:
        """Fill each slot in `moves` with the first `length` tokens that its source held before any move."""
        if moves:
            targets, sources = uploaded(np.array([list(moves), list(moves.values())]), self._device).unbind()
            for layer in self._layers:
                for stored in layer:
                    filled = stored[:, :, :length]
                    filled.index_copy_(0, targets, filled.index_select(0, sources))
