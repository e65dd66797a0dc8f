"""Token sequences merged on their shared prefixes, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ablation.records import Tokens

Indices = NDArray[np.int64]
BLOCK = 128


class Block(NamedTuple):
    queries: Indices  # consecutive nodes
    keys: Indices  # every node that one of the queries attends to


def shared_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


class PrefixTree:
    """Nodes are numbered depth first, so node j is node i or an ancestor of it exactly when j <= i < ends[j]."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        tokens: list[int] = []
        depths: list[int] = []
        self.paths: list[Indices] = [np.empty(0, np.int64)] * len(sequences)  # the nodes of each sequence
        ends = np.empty(sum(map(len, sequences)), np.int64)
        previous: Tokens = ()
        path: Indices = np.empty(0, np.int64)
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared, first_new = shared_length(previous, sequence), len(tokens)
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(first_new, len(tokens))])
            ends[path] = len(tokens)
            previous = sequence
        self.tokens, self.depths, self.ends = np.array(tokens), np.array(depths), ends[: len(tokens)]

    def __len__(self) -> int:
        return len(self.tokens)

    def blocks(self) -> list[Block]:
        """Runs of nodes with the keys they need: the run itself and its first node's ancestors.

        A node thus meets at most its depth plus two blocks of keys, however large the tree is.
        """
        runs = np.array_split(np.arange(len(self)), -(-len(self) // BLOCK))
        return [Block(run, np.concatenate([np.flatnonzero(self.ends[: run[0]] > run[0]), run])) for run in runs]
