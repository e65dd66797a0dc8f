"""Splits the tokens of one call into chunks of hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ablation_kernels.transfers import on_host, upload


@dataclass(frozen=True)
class Chunk:
    """Some hidden states, and the tokens that they predict.

    A cell is one (state, target) entry of the chunk's logits. Several tokens can be the same cell.
    """

    states: slice  # rows of the hidden states in use
    tokens: Tensor | slice  # which of the call's tokens these are
    cell_rows: Tensor  # [cells], counted from the chunk's first state
    cell_targets: Tensor  # [cells]
    token_cells: Tensor  # [tokens]


def split(
    state_count: int, targets: Tensor, states: Tensor | None, vocabulary: int, chunk_rows: int
) -> Iterator[Chunk]:
    """Every one of the `state_count` states must predict a token."""
    edges = [*range(0, state_count, chunk_rows), state_count]
    spans = [slice(start, stop) for start, stop in pairwise(edges)]
    if states is None:
        for span in spans:
            rows = torch.arange(span.stop - span.start, device=targets.device)
            yield Chunk(span, span, rows, targets[span], rows)
        return

    # How many cells a chunk has depends on the values, so this is the host's work.
    keys, order = (on_host(states) * vocabulary + on_host(targets)).sort(stable=True)
    cells, token_cells = keys.unique_consecutive(return_inverse=True)
    edge_keys = torch.tensor(edges) * vocabulary
    token_edges, cell_edges = (torch.searchsorted(column, edge_keys).tolist() for column in (keys, cells))
    for span, (first, last), (first_cell, last_cell) in zip(
        spans, pairwise(token_edges), pairwise(cell_edges), strict=True
    ):
        own = cells[first_cell:last_cell]
        rows = own // vocabulary - span.start
        indices = order[first:last], rows, own % vocabulary, token_cells[first:last] - first_cell
        yield Chunk(span, *(upload(index, targets.device) for index in indices))
