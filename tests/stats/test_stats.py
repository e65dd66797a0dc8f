"""Seeded simulations of whole studies. `pytest -s` prints the figures that docs/measurements.md gives."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri

import ablation
from ablation.analysis.verdicts import judge
from ablation.errors import UsageError
from ablation.stats.intervals import Interval, Spread, compare, mean_interval, size_to_detect, spread
from ablation.stats.ratios import cost_ratio
from ablation.study.record.waves import confidence_level

STUDIES, SAMPLES = 3000, 4


@dataclass(frozen=True)
class World:
    """An item's chance is the normal CDF of a sum of normal effects, so each arm's true success is known exactly."""

    success: float
    gain: float = 0.0
    seeds: int = 5
    items: int = 64
    seed_spread: float = 0.03  # of a run's true success; independent between arms, so pairing removes none of it
    item_effect: float = 0.0  # how far, in probits, an arm favours some items on every seed

    @property
    def truth(self):
        return self.gain

    def simulate(self, studies, arms=2):
        """studies x arms x seeds x items. Each study draws its own items, which differ in difficulty."""
        rng = np.random.default_rng(0)
        centre = ndtri(self.success + self.gain * (np.arange(arms) > 0))[:, None, None]
        seed_effect = self.seed_spread / stats.norm.pdf(centre)
        effects = rng.normal(size=(studies, 1, 1, self.items))
        effects = effects + self.item_effect * rng.normal(size=(studies, arms, 1, self.items))
        scale = np.sqrt(2 + self.item_effect**2)
        seed_draws = seed_effect * rng.normal(size=(studies, arms, self.seeds, 1))
        chance = ndtr(effects + scale * (centre * np.sqrt(1 + seed_effect**2) + seed_draws))
        return (rng.random((SAMPLES, *chance.shape), np.float32) < chance.astype(np.float32)).mean(0)


def pooled(baseline, candidate):
    """The common mistake: every outcome counted as independent evidence."""
    differences = (candidate - baseline).ravel()
    mean, half_width = differences.mean(), 1.96 * differences.std(ddof=1) / np.sqrt(differences.size)
    return Interval(mean, mean - half_width, mean + half_width)


def coverages(world):
    """Of our interval, and of the pooled one, which misses by so much that fewer studies show it."""
    studies = world.simulate(STUDIES)
    assert (studies[:, 1] - studies[:, 0]).mean() == pytest.approx(world.truth, abs=0.005)
    intervals = [compare(*study) for study in studies], [pooled(*study) for study in studies[:500]]
    ours, theirs = (np.mean([found.low <= world.truth <= found.high for found in each]) for each in intervals)
    print(f"\n{world}: coverage {ours:.1%}, pooled {theirs:.1%}")
    return ours, theirs


WORLDS = [
    World(success, gain=0.03, seeds=seeds, item_effect=item_effect)
    for seeds in (3, 5, 10)
    for success, item_effect in ((0.05, 0.0), (0.9, 0.0), (0.5, 0.5))
]


@pytest.mark.parametrize("world", WORLDS, ids=lambda world: f"{world.seeds} seeds at {world.success}")
def test_the_interval_covers_where_a_pooled_one_does_not(world):
    ours, theirs = coverages(world)
    assert ours >= 0.94 > theirs


def test_seeds_alone_miss_item_effects():
    world = World(0.5, gain=0.03, seeds=10, item_effect=0.5)
    intervals = [mean_interval((after - before).mean(1)) for before, after in world.simulate(500)]
    assert np.mean([found.low <= world.truth <= found.high for found in intervals]) < 0.9


@pytest.mark.parametrize("seeds", [3, 5])
def test_a_stage_of_five_equal_arms_rarely_names_a_winner(seeds):
    studies = World(0.5, seeds=seeds).simulate(1500, arms=5)

    def named(confidence):
        verdicts = [{judge(compare(base, arm, confidence=confidence), 0.02) for arm in rest} for base, *rest in studies]
        return np.mean(["better" in stage for stage in verdicts])

    corrected, uncorrected = named(confidence_level(4)), named(0.95)
    print(f"\n{seeds} seeds: a false winner in {corrected:.1%} of stages, uncorrected {uncorrected:.1%}")
    assert corrected <= 0.05 < uncorrected


@pytest.mark.parametrize("arms", [1, 4])
def test_a_gain_of_015_is_found(arms):
    studies = World(0.4, gain=0.15, items=500).simulate(600)
    power = np.mean([judge(compare(*study, confidence=confidence_level(arms)), 0.02) == "better" for study in studies])
    print(f"\npower as one of {arms}: {power:.1%}")
    assert power >= 0.8


def test_the_advised_size_has_the_power_that_it_promises():
    world = World(0.5, gain=0.05, seeds=3, items=100)
    seen = [spread(*study) for study in world.simulate(500)]
    needed = size_to_detect(Spread(np.sqrt(np.mean([s.seed**2 for s in seen])), 0.0, 3, 100), 0.05, 0.95)
    studies = replace(world, seeds=needed.seeds).simulate(800)
    assert 0.75 < np.mean([compare(*study).low > 0 for study in studies]) < 0.88


def test_sizes_match_the_textbook_and_grow_items_when_seeds_cannot_help():
    assert size_to_detect(Spread(0.04, 0.0, 3, 100), 0.02, 0.95) == Spread(0.04, 0.0, 34, 100)  # Cohen's d = 0.5
    needed = size_to_detect(Spread(0.01, 0.1, 3, 100), 0.02, 0.95)
    assert needed.items > 100
    assert needed.detectable(0.95) <= 0.02 < replace(needed, seeds=needed.seeds - 1).detectable(0.95)
    assert size_to_detect(Spread(0.04, 0.0, 3, 100), 0.0, 0.95) is None


def test_without_item_effects_it_is_the_paired_t_interval():
    before, after = np.array([0.5, 0.55, 0.4]), np.array([0.6, 0.7, 0.45])
    found = ablation.compare(np.tile(before[:, None], 7), np.tile(after[:, None], 7))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_without_seed_effects_it_is_the_t_interval_over_items():
    by_item = np.array([0.0, 1.0, 0.25, 0.5, 0.5])
    found = compare(np.zeros((3, 5)), np.tile(by_item, (3, 1)))
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(by_item, 0).confidence_interval())


def test_a_cost_ratio_is_the_same_either_way_round():
    there, back = cost_ratio([2, 4, 3], [1, 1, 3]), cost_ratio([1, 1, 3], [2, 4, 3])
    assert there.mean == pytest.approx(0.5)
    assert (there.low, there.high) == pytest.approx((1 / back.high, 1 / back.low))


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ([[1, 0]], "one shape"),
        ([1, 0], "one shape"),
        ([[1, 0], [1]], "every item on every seed"),
        ([[1, 0], [1, np.nan]], "not finite"),
    ],
)
def test_bad_tables_are_refused(candidate, message):
    with pytest.raises(UsageError, match=message):
        compare([[0, 0], [0, 1]], candidate)
