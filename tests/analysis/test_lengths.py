import numpy as np
import pytest

from ablation.analysis.comparisons import length_difference
from ablation.records import Evaluation, ItemOutcome

BOTH = (True, False)


def evaluated(random, success, item_lengths, wrong_extra=0.0):
    """Wrong answers are 50 tokens longer than right ones."""
    right = random.random((len(item_lengths), 4)) < success
    lengths = (
        item_lengths[:, None] + ~right * (50 + wrong_extra) + random.normal(0, 10, right.shape) + random.normal(0, 2)
    )
    items = [ItemOutcome(str(n), "", tuple(right[n]), False, lengths=tuple(lengths[n])) for n in range(len(right))]
    return Evaluation(tuple(items), {}, (), 0.0)


def pairs(random, wrong_extra=0.0, seeds=4):
    items = random.uniform(20, 400, 24)
    return [(evaluated(random, 0.3, items), evaluated(random, 0.7, items, wrong_extra)) for _ in range(seeds)]


def test_more_success_alone_is_no_change_in_length():
    random = np.random.default_rng(0)
    intervals = [length_difference(pairs(random), "sampled", BOTH, 0.95) for _ in range(100)]
    assert sum(interval.low <= 0 <= interval.high for interval in intervals) >= 92


def test_shorter_wrong_answers_are_found_and_told_from_right_ones():
    runs = pairs(np.random.default_rng(1), wrong_extra=-30, seeds=12)
    right, wrong, both = (length_difference(runs, "sampled", each, 0.95) for each in ((True,), (False,), BOTH))
    assert abs(right.mean) < 4 and wrong.high < both.mean < right.low
    assert wrong.mean == pytest.approx(-30, abs=4)


def test_results_without_lengths_give_no_interval():
    earlier = Evaluation((ItemOutcome("0", "", (True,), True),), {}, (), 0.0)
    assert length_difference([(earlier, earlier)] * 3, "greedy", BOTH, 0.95) is None
