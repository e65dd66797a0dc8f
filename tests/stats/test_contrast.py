import numpy as np
import pytest
from scipy.stats import betabinom, binomtest

from ablation.records import Group, Problem
from ablation.stats.contrast import PassRateSpread, SizeResult, advise, no_contrast_chance, wilson_interval

SECONDS = {"rollout": 1.0, "verify": 0.0, "head": 3.0, "backbone": 1.0, "optimizer": 0.0}
MIXED, FAILED = ["right", "wrong"], ["wrong", "wrong"]


@pytest.mark.parametrize("count", [0, 7, 32])
def test_the_interval_is_wilsons(count):
    assert wilson_interval(count, 32) == pytest.approx(tuple(binomtest(count, 32).proportion_ci(method="wilson")))


def test_the_spread_predicts_contrast_at_sizes_it_did_not_see():
    spread = PassRateSpread.fit(betabinom.rvs(6, 0.3, 1.2, size=20_000, random_state=0).tolist(), 6)
    truth = 1 - betabinom.pmf([0, 32], 32, 0.3, 1.2).sum()
    assert spread.contrast(32) == pytest.approx(truth, abs=0.015)
    assert 1 - no_contrast_chance(spread.mean, 32) > truth + 0.2


def test_sampling_noise_is_not_taken_for_spread():
    spread = PassRateSpread.fit(np.random.default_rng(0).binomial(8, 0.1, 20_000).tolist(), 8)
    assert spread.contrast(8) == pytest.approx(1 - no_contrast_chance(0.1, 8), abs=0.015)


@pytest.mark.parametrize("passes", [[0, 0], [8, 8], [0, 8, 0, 8]])
def test_certain_problems_give_no_contrast(passes):
    assert PassRateSpread.fit(passes, 8).contrast(16) == 0


def result(*groups):
    def group(outcomes):
        return Group(Problem("", "", ""), (), (), tuple(float(o == "right") for o in outcomes), tuple(outcomes))

    return SizeResult(len(groups[0]), [group(outcomes) for outcomes in groups * 10], SECONDS)


@pytest.mark.parametrize(
    ("results", "advice"),
    [
        ([result(["truncated"] * 2)], "raise decoding.max_tokens"),
        ([result(["no_answer"] * 2)], "task.shots"),
        ([result(FAILED)], "easier problems"),
        ([result(["right"] * 2)], "harder problems"),
        ([result(MIXED, FAILED, FAILED), result(*[MIXED * 2] * 3)], "sampling.group_size=4"),
        ([result(MIXED, FAILED, FAILED)], "sampling=curriculum"),
        ([result(MIXED)], "compare kernels"),
    ],
)
def test_advice_follows_the_first_obstacle(results, advice):
    assert advice in advise(results[0], results)
