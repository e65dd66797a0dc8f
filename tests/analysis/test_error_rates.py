"""Seeded simulations of the verdict rule on runs of many shapes. `make test-long` prints their figures.

A stage errs if, at any look, the interval of any arm misses the true difference among runs that do not collapse. Every
false verdict is such a miss, wherever the truth lies.
"""

import csv
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import ablation
from ablation.analysis.verdicts import rule
from ablation.stats.intervals import COLLAPSED, FAILED, runs_under
from ablation.study.record.waves import confidence_level

ITEMS, SAMPLES, ARMS, MARGIN = 128, 4, 5, 0.02
DESIGNS = [(3, 1, 1), (5, 1, 1), (10, 1, 1), (20, 1, 1), (3, 2, 2), (5, 4, 3)]  # seeds, comparisons, looks


def normal(mean=0.62, deviations=(0.085,), correlation=0.0):
    def draw(rng, seeds):
        noise = correlation**0.5 * rng.normal(size=seeds) + (1 - correlation) ** 0.5 * rng.normal(size=(ARMS, seeds))
        return mean + np.resize(deviations, ARMS)[:, None] * noise

    return draw


def bounded(mean, deviations):
    size = mean * (1 - mean) / np.resize(deviations, ARMS)[:, None] ** 2 - 1
    return lambda rng, seeds: rng.beta(mean * size, (1 - mean) * size, (ARMS, seeds))


def collapsing(rate, arms, keeps=0.03):
    def draw(rng, seeds):
        runs = normal(deviations=(0.05,))(rng, seeds)
        runs[arms] *= np.where(rng.random(runs[arms].shape) < rate, keeps, 1)
        return runs

    return draw


def of_the_example(column):
    """Each arm draws from the twenty runs of one of the example's five real arms."""
    with (Path(__file__).parents[2] / "multirun/example/runs.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["stage"] == "2"]
    arms = "grpo", "dr_grpo", "group_16", "curriculum", "short_lists"
    real = [[float(row[column]) for row in rows if row["arm"] == arm] for arm in arms]
    return lambda rng, seeds: np.array([rng.choice(runs, seeds) for runs in real])


ONE, ALL = slice(1, 2), slice(None)
SHAPES = {
    "normal": normal(),
    "normal, correlated": normal(correlation=0.7),
    "steady baseline": normal(deviations=(0.025, 0.1, 0.1, 0.1, 0.1)),
    "steady arms": normal(deviations=(0.1, 0.025, 0.025, 0.025, 0.025)),
    "ceiling, steady baseline": bounded(0.949, (0.008, 0.067, 0.055, 0.036, 0.018)),
    "ceiling, steady arms": bounded(0.949, (0.055, 0.008, 0.018, 0.036, 0.008)),
    "floor": bounded(0.05, (0.008, 0.06, 0.045, 0.03, 0.018)),
    "the example's curves": of_the_example("held_out_success"),
    "the example's ends": of_the_example("held_out_sampled"),
    **{f"{rate:.0%} of one arm collapse": collapsing(rate, ONE) for rate in (0.05, 0.1, 0.2)},
    **{f"{rate:.0%} of all collapse": collapsing(rate, ALL) for rate in (0.05, 0.1, 0.2)},
    "10% of one arm halve": collapsing(0.1, ONE, keeps=0.5),
}


def scored(rng, runs, leanings=None):
    """arms x seeds -> arms x seeds x items. Items differ in difficulty, and each arm favours some on every seed."""
    runs = runs.clip(0, 1)[..., None]
    shape = leanings or (len(runs), 1, ITEMS)
    leaning = 0.6 * rng.uniform(-1, 1, shape[1:]) + 0.4 * rng.uniform(-1, 1, shape)
    chance = (runs + np.minimum(runs, 1 - runs) * leaning).astype(np.float32)
    return (rng.random((SAMPLES, *chance.shape), np.float32) < chance).mean(0)


def error_rates(draw, studies, designs, lines=(COLLAPSED,)):
    """With several lines, the truth is the range of the differences that they give."""
    rng, many = np.random.default_rng(0), 20_000
    population = scored(rng, draw(rng, many), leanings=(ARMS, many, ITEMS))
    usual = np.array([[table[~runs_under(line, table)].mean() for line in lines] for table in population])
    truths = usual - usual[0]

    def errs(tables, seeds, comparisons, looks):
        level = confidence_level(comparisons, looks)
        for arm in range(1, comparisons + 1):
            for look in range(looks):
                found = rule(tables[0, : seeds << look], tables[arm, : seeds << look], level, MARGIN).difference
                if found.low > truths[arm].max() or found.high < truths[arm].min():
                    return True
        return False

    stages = (scored(rng, draw(rng, 20)) for _ in range(studies))
    return np.mean([[errs(tables, *design) for design in designs] for tables in stages], axis=0)


@pytest.mark.parametrize("shape", ["ceiling, steady baseline", "10% of one arm collapse"])
def test_five_seeds_keep_the_error_rate_near_the_ceiling_and_under_collapses(shape):
    assert error_rates(SHAPES[shape], 1000, [(5, 1, 1)]) <= 0.065


@pytest.mark.long
@pytest.mark.parametrize("shape", SHAPES)
def test_every_design_keeps_the_error_rate(shape):
    rates = error_rates(SHAPES[shape], 2000, DESIGNS)
    print(f"\n{shape}: {', '.join(f'{rate:.1%}' for rate in rates)}")
    assert rates.max() <= (0.08 if shape == "20% of all collapse" else 0.065)


@pytest.mark.long
def test_where_ordinary_runs_straddle_the_line_the_interval_holds_between_the_two_lines():
    """A third of one arm's runs lie under the upper line, with no gap between them and the rest."""
    draw = bounded(0.15, (0.03, 0.1, 0.08, 0.06, 0.04))
    upper, either = (error_rates(draw, 2000, DESIGNS, lines) for lines in ((COLLAPSED,), (COLLAPSED, FAILED)))
    print(f"\nlow and wide: {upper} by the upper line, and {either} by both")
    assert either.max() <= 0.065


@pytest.mark.long
@pytest.mark.parametrize(("gain", "seeds"), [(0.17, 7), (0.085, 18), (0.0425, 65)])
def test_on_normal_runs_it_needs_few_more_seeds_than_a_paired_t_test(gain, seeds):
    """The t test has about 80% power with so many seeds. Every item is alike to both arms here, which suits it."""
    rng, more = np.random.default_rng(0), int(1.3 * seeds)
    runs = (rng.normal([[0.55], [0.55 + gain]], 0.085, (2000, 2, more))).clip(0, 1)
    plain, ours = [], []
    for pair in runs:
        before, after = rng.binomial(SAMPLES, pair[..., None], (2, more, ITEMS)) / SAMPLES
        plain.append((after - before).mean(1)[:seeds])
        ours.append([rule(before[:n], after[:n], 0.95, MARGIN).verdict == "better" for n in (seeds, more)])
    power = (stats.ttest_1samp(plain, 0, axis=1).confidence_interval().low > 0).mean()
    print(f"\n{gain}: {power:.1%} for the t test on {seeds} seeds; ours on {seeds} and {more}: {np.mean(ours, 0)}")
    assert np.mean(ours, 0)[1] >= power > 0.7


@pytest.mark.parametrize("seeds", [3, 5, 10, 20])
def test_an_arm_that_gains_when_it_works_is_not_called_better_once_it_has_collapsed(seeds):
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        runs, collapses = rng.normal([[0.62], [0.67]], 0.01, (2, seeds)), rng.random(seeds) < 1 / 3
        runs[1, collapses] *= 0.03
        if collapses.any():
            found.append(ablation.verdict(*scored(rng, runs)).verdict)
    assert "better" not in found and (seeds < 10 or found.count("mixed") > len(found) / 2)
