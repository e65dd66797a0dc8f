import pytest

from ablation.analysis.verdicts import PairedScores, rule_with_doubts


def pairs(gain, count):
    return [([0.4 + seed % 3 / 1000] * 8, [0.4 + gain + seed % 2 / 1000] * 8) for seed in range(count)]


def ruled(scored, unfair=0):
    causes = ["it starved"] * unfair + [None] * (len(scored) - unfair)
    return rule_with_doubts(PairedScores.of(scored), scored, causes, 0.95, 0.02)


@pytest.mark.parametrize(("gain", "verdict"), [(0.1, "better"), (-0.1, "worse"), (0.0, "equivalent")])
@pytest.mark.parametrize("lost", [([0.4] * 8, None), (None, [0.4] * 8)])
def test_runs_that_fail_on_seven_of_ten_seeds_leave_no_verdict(gain, verdict, lost):
    assert ruled(pairs(gain, 3)).verdict == verdict
    found = ruled(pairs(gain, 3) + [lost] * 7)
    assert (found.verdict, found.gain_ruled_out) == (None, False)
    assert "7 of 20 runs are missing" in found.reason and found.difference.mean == pytest.approx(gain, abs=0.001)


def test_a_verdict_that_no_result_of_a_missing_run_could_overturn_stands():
    assert ruled([*pairs(0.5, 9), ([0.4] * 8, None)]).verdict == "better"
    assert ruled([*pairs(-0.35, 19), ([0.4] * 8, None)]).verdict == "worse"


def test_a_verdict_must_hold_without_its_unfair_pairs():
    assert ruled(pairs(-0.17, 5), unfair=2).verdict == "worse"
    assert ruled(pairs(-0.17, 5), unfair=3).verdict is None
    scored = pairs(-0.17, 9) + pairs(0.0, 3)
    assert ruled(scored).verdict == "worse"
    assert "on 9 of 12 seeds it starved" in ruled(scored, unfair=9).reason
