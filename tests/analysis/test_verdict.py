import numpy as np
import pytest

import ablation
from ablation.errors import UsageError

STEADY = 0.6 + np.tile([0.0, 0.01, -0.01, 0.005, -0.005], 2)
NOISE = np.tile([0.001, -0.001], 5)


def with_a_collapse(runs):
    return np.array([0.02, *runs[1:]])


@pytest.mark.parametrize(
    ("gain", "plain", "arm_collapses", "baseline_collapses"),
    [
        (0.05, "better", "mixed", "better"),
        (-0.05, "worse", "worse", "mixed"),
        (0.0, "equivalent", "mixed", "mixed"),
    ],
)
def test_collapses_that_point_the_other_way_make_a_verdict_mixed(gain, plain, arm_collapses, baseline_collapses):
    arm = STEADY + gain + NOISE
    pairs = (STEADY, arm), (STEADY, with_a_collapse(arm)), (with_a_collapse(STEADY), arm)
    found = [ablation.verdict(*pair) for pair in pairs]
    assert [each.verdict for each in found] == [plain, arm_collapses, baseline_collapses]
    assert [each.mean for each in found] == pytest.approx([gain] * 3, abs=0.001)
    assert not any(each.gain_ruled_out for each in found if each.verdict == "mixed")
    assert ablation.verdict(with_a_collapse(STEADY), with_a_collapse(arm)).verdict == plain


def test_no_gain_does_not_stand_against_a_baseline_that_collapses_more():
    arm = STEADY - 0.015 + 30 * NOISE
    assert ablation.verdict(STEADY, arm).word == ablation.verdict(STEADY, with_a_collapse(arm)).word == "no gain"
    assert ablation.verdict(with_a_collapse(STEADY), arm).word == "mixed"


def test_a_gain_that_all_runs_bear_out_stands_despite_a_collapse():
    found = ablation.verdict(STEADY - 0.4, with_a_collapse(STEADY + 0.2 + NOISE))
    assert (found.verdict, found.arm_collapses) == ("better", 1)
    assert "better among the runs that did not collapse" in found.sentence and "9 of 10 seeds" in found.sentence
    assert "1 of 10 runs of the candidate collapsed and 0 of the baseline" in found.sentence
    assert "at most 39% and 26%" in found.sentence and "Over all runs it was 0.722 against 0.200" in found.sentence


def test_a_shallow_collapse_of_the_baseline_does_not_excuse_a_deep_one_of_the_arm():
    baseline = np.array([*STEADY[:-1], 0.39])
    arm = with_a_collapse(np.array([*STEADY[:-1], 0.45]) + 0.05)
    assert ablation.verdict(baseline, arm).verdict == "mixed"


@pytest.mark.parametrize(("items", "verdict"), [(16, "inconclusive"), (148, "inconclusive"), (149, "equivalent")])
def test_items_without_variation_prove_only_as_much_as_their_number_allows(items, verdict):
    solved = np.ones((3, items))
    found = ablation.verdict(solved, solved)
    assert found.verdict == verdict and -found.low == found.high == pytest.approx(3 / items, rel=0.1)
    assert ablation.compare(solved, solved) == found.difference


def test_one_wrong_answer_does_not_lift_the_floor():
    solved, nearly = np.ones((3, 16)), np.ones((3, 16))
    nearly[0, 0] = 0.75
    assert ablation.verdict(solved, nearly).high > 0.15


def test_one_score_for_each_seed_has_no_floor():
    assert ablation.verdict([0.6, 0.7, 0.65], [0.6, 0.7, 0.65]).verdict == "equivalent"


def test_the_noise_of_an_evaluation_is_no_collapse():
    runs = (np.arange(32) < np.array([[6], [5], [1]])).astype(float)
    assert ablation.verdict(runs, runs[::-1]).arm_collapses == 0
    assert ablation.verdict(runs.repeat(16, 1), runs[::-1].repeat(16, 1)).arm_collapses == 1


@pytest.mark.parametrize(
    ("candidate", "message"),
    [([61, 62, 63], "Divide percentages by 100"), ([0.6, 0.7], "one shape"), ([[0.6], [0.6, 0.7], [1]], "every item")],
)
def test_bad_scores_are_refused(candidate, message):
    with pytest.raises(UsageError, match=message):
        ablation.verdict([0.5, 0.6, 0.7], candidate)


def test_two_seeds_are_refused():
    with pytest.raises(UsageError, match="needs 3 paired seeds"):
        ablation.verdict([0.5, 0.6], [0.6, 0.7])
