import random

from hypothesis import given
from hypothesis import strategies as st

from ablation.model.prefix_tree import BLOCK, PrefixTree


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60).map(tuple), min_size=1, max_size=20))
def test_a_node_for_each_distinct_prefix_and_its_ancestors_in_its_block(sequences):
    tree = PrefixTree(sequences)
    assert len(tree) == len({sequence[: n + 1] for sequence in sequences for n in range(len(sequence))})
    keys = {query: block.keys for block in tree.blocks() for query in block.queries}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path]) == sequence
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [key for key in keys[node] if key <= node < tree.ends[key]] == list(path[: depth + 1])


def test_attention_cost_is_linear_in_the_pack():
    rng = random.Random(0)
    tree = PrefixTree([tuple(rng.choices(range(1000), k=50)) for _ in range(400)])
    assert max(len(block.keys) for block in tree.blocks()) <= BLOCK + 50
