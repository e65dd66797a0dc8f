"""The rule on runs whose seeds do not match."""

import numpy as np
import pytest
from scipy.stats import ttest_ind

from ablation.analysis.verdicts import UnpairedScores, rule_unpaired


def ruled(before, after, missing=(0, 0)):
    diverged = np.zeros(len(before), bool), np.zeros(len(after), bool)
    return rule_unpaired(UnpairedScores(np.array(before), np.array(after), diverged), missing, 0.95, 0.02)


def test_far_from_the_ends_it_is_welchs_interval():
    before, after = [0.44, 0.45, 0.47, 0.46, 0.43], [0.52, 0.56, 0.55]
    found, welch = ruled(before, after), ttest_ind(after, before, equal_var=False).confidence_interval()
    assert found.verdict == "better"
    assert (found.difference.low, found.difference.high) == pytest.approx(welch, abs=1e-3)


def test_a_collapse_takes_no_other_run_with_it_and_counts_by_its_rate():
    healthy, better = [0.50, 0.51, 0.49], [0.60, 0.61, 0.59]
    found = ruled([*healthy * 3, 0.0], [*better, 0.0])
    assert (found.verdict, found.judged_pairs, found.difference.mean) == ("mixed", 12, pytest.approx(0.1))
    assert ruled([*healthy, 0.0], [*better * 3, 0.0, 0.0]).verdict == "better"


def test_too_few_or_missing_runs_give_no_verdict():
    assert "3 runs of each arm" in ruled([0.5, 0.51, 0.49], [0.6, 0.61]).reason
    assert "1 of 7 runs are missing" in ruled([0.5, 0.51, 0.49], [0.6, 0.61, 0.59], missing=(0, 1)).reason


@pytest.mark.parametrize(("logit", "deviation", "collapses"), [(0, 0.2, 0), (0, 0.2, 0.15), (3, 0.8, 0)])
def test_arms_that_are_alike_are_rarely_told_apart(logit, deviation, collapses):
    rng, studies = np.random.default_rng(0), 500

    def runs(count):
        return (rng.random(count) >= collapses) / (1 + np.exp(-rng.normal(logit, deviation, count)))

    wrong = sum(ruled(runs(8), runs(4)).verdict in ("better", "worse") for _ in range(studies))
    assert wrong / studies < 0.07
