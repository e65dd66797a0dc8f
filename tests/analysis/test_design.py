"""Seeded simulations of whole stages, through the code that rules on a look and plans the next.

`make test-long` prints the figures that docs/measurements.md gives. The scenario is fitted to `study=cpu`.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest

from ablation.analysis.decisions import next_looks
from ablation.analysis.verdicts import is_decided, rule
from ablation.study.record.waves import Arm, Wave, added_level, confidence_level

MARGIN = 0.02


@dataclass(frozen=True)
class Scenario:
    baseline: float
    deviation: float  # of the baseline's runs; another arm's is scaled by sqrt(p (1 - p))
    correlation: float  # between arms on one seed
    effects: tuple[float, ...]
    cost: float = 1.0  # of a run

    @cached_property
    def means(self):
        return self.baseline + np.array((0, *self.effects))[:, None]

    @cached_property
    def deviations(self):
        return self.deviation * np.sqrt(self.means * (1 - self.means) / (self.baseline * (1 - self.baseline)))

    def draw(self, rng, arms, seeds):
        """A score for each seed of each of `arms`, where 0 is the baseline."""
        shared, own = rng.normal(size=seeds), rng.normal(size=(len(self.means), seeds))
        noise = np.sqrt(self.correlation) * shared + np.sqrt(1 - self.correlation) * own
        runs = (self.means + self.deviations * noise).clip(0, 1)
        return {arm: runs[int(arm), :, None] for arm in arms}


# Five arms that learn at 0.67, 0.8, 1, 1.25 and 1.5 times the baseline's speed, on a task that plateaus.
FINAL = Scenario(0.949, 0.039, 0.0, (-0.054, -0.026, 0.0, 0.0197, 0.032))
CURVE = Scenario(0.813, 0.050, 0.23, (-0.094, -0.049, 0.0, 0.043, 0.072), cost=1.1)
EQUAL = replace(CURVE, effects=(0.0,) * 5)


def run_stage(scenario, rng, seeds, looks, taken, worth_extending):
    """Returns each arm's last ruling, and the cost in runs."""
    arms = tuple(map(str, range(len(scenario.effects) + 1)))
    confidence = confidence_level(len(arms) - 1, looks)
    waves = [Wave(purpose="look", stage=2, arms=arms, seeds=tuple(range(seeds)), confidence=confidence)]
    rows, rulings = {}, {}
    for _ in range(taken):
        wave = waves[-1]
        new = [seed for seed in wave.seeds if ("0", seed) not in rows]
        for arm, table in scenario.draw(rng, wave.arms, len(new)).items():
            rows |= {(arm, seed): row for seed, row in zip(new, table, strict=True)}
        baseline, *others = (np.array([rows[arm, seed] for seed in wave.seeds]) for arm in wave.arms)
        rulings |= {
            arm: rule(baseline, own, wave.confidence, MARGIN) for arm, own in zip(wave.arms[1:], others, strict=True)
        }
        undecided = [arm for arm in wave.arms[1:] if not is_decided(rulings[arm].verdict, rulings[arm].gain_ruled_out)]
        if not (later := next_looks({arm: wave for arm in undecided if worth_extending(rulings[arm])}, waves, looks)):
            break
        waves += later
    return list(rulings.values()), scenario.cost * len(rows)


def simulate(scenario, studies, seeds, looks, taken=None, worth_extending=bool, no_gain_counts=True):
    """The right decisions and the runs of a study, and the share of studies with a false verdict."""
    rng, right, runs, false = np.random.default_rng(0), [], [], []
    for _ in range(studies):
        rulings, cost = run_stage(scenario, rng, seeds, looks, taken or looks, worth_extending)
        decided = [
            {"better": effect > 0, "worse": effect < 0, "equivalent": abs(effect) < MARGIN}.get(
                r.verdict, effect < MARGIN
            )
            for r, effect in zip(rulings, scenario.effects, strict=True)
            if is_decided(r.verdict, no_gain_counts and r.gain_ruled_out)
        ]
        right.append(sum(decided))
        runs.append(cost)
        false.append(not all(decided))
    return np.mean(right), np.mean(runs), np.mean(false)


@pytest.mark.long
def test_looks_at_the_curve_need_under_half_the_runs_of_one_look_at_the_end():
    """In that one look, an inconclusive arm is never decided."""
    right, runs, _ = simulate(CURVE, 1000, seeds=5, looks=3)
    fewer, more, _ = simulate(FINAL, 1000, int(np.ceil(2.5 * runs / 6)), looks=1, no_gain_counts=False)
    assert more >= 2.5 * runs and fewer < right


@pytest.mark.long
@pytest.mark.parametrize(("no_gain_counts", "least"), [(False, 2.5), (True, 1.5)])
def test_how_many_runs_one_look_at_the_end_needs_to_draw_level(no_gain_counts, least):
    right, runs, _ = simulate(CURVE, 4000, seeds=5, looks=3)
    seeds = bisect_left(range(80), right, lo=20, key=lambda n: simulate(FINAL, 1000, n, 1, 1, bool, no_gain_counts)[0])
    print(f"\n{right:.2f} right in {runs:.0f} runs; one look needs {6 * seeds}, with {no_gain_counts=}")
    assert 6 * seeds >= least * runs


def test_three_looks_at_five_equal_arms_keep_the_error_rate_by_their_correction(monkeypatch):
    assert simulate(EQUAL, 1000, 5, 3)[2] <= 0.05
    monkeypatch.setitem(globals(), "confidence_level", lambda comparisons, _: 1 - 0.05 / comparisons)
    assert simulate(EQUAL, 1000, 5, 3)[2] > 0.05


def is_promising(ruling):
    return abs(ruling.difference.mean) > (ruling.difference.high - ruling.difference.low) / 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("looks", "taken", "worth_extending"),
    [(3, 3, bool), (3, 5, bool), (3, 6, is_promising), (2, 4, bool), (1, 1, bool), (1, 4, bool)],
)
def test_five_equal_arms_rarely_get_a_false_verdict_however_they_are_extended(looks, taken, worth_extending):
    false = simulate(EQUAL, 4000, 5, looks, taken, worth_extending)[2]
    print(f"\n{taken} looks taken of {looks} planned, by {worth_extending.__name__}: a false verdict in {false:.1%}")
    assert false <= 0.05


@pytest.mark.long
def test_extending_without_the_correction_would_not_do(monkeypatch):
    monkeypatch.setitem(globals(), "confidence_level", lambda comparisons, _: 1 - 0.05 / comparisons)
    false = simulate(EQUAL, 4000, 5, 3)[2]
    print(f"\nuncorrected for its looks: {false:.1%}")
    assert false > 0.05


def adds_until_one_wins(runs, luck):
    return 0.0


def adds_if_the_baseline_was_unlucky(runs, luck):
    return 0.0 if runs[0].mean() < EQUAL.baseline else None


def copies_the_luckiest_arm(runs, luck):
    """A small change to that arm shares most of its luck on these seeds."""
    return 0.9 * luck[1 + np.argmax([run.mean() for run in runs[1:]])]


def false_verdicts_on_added_arms(user, studies, planned, seeds, level=added_level, most=10):
    """No arm differs from the baseline, whose runs all of them share. The user has seen every run so far."""
    rng, false = np.random.default_rng(0), 0
    for _ in range(studies):
        shared, luck = rng.normal(size=seeds), list(rng.normal(size=(1 + planned, seeds)))

        def run(own, shared=shared):
            return (EQUAL.baseline + EQUAL.deviation * (shared + own) / np.sqrt(2)).clip(0, 1)[:, None]

        arms = [Arm(stage=2, name=str(index), overrides=(), config=None) for index in range(1 + planned)]
        while len(arms) <= planned + most and (inherited := user(list(map(run, luck)), luck)) is not None:
            luck.append(inherited + np.sqrt(1 - 0.81 * np.any(inherited)) * rng.normal(size=seeds))
            arms.append(replace(arms[0], added=len(arms)))
            if rule(run(luck[0]), run(luck[-1]), level(arms, 1, 1), MARGIN).verdict in ("better", "worse"):
                false += 1
                break
    return false / studies


def counting_arms_alone(arms, studies, looks):
    return confidence_level(len(arms) - 1)


@pytest.mark.long
@pytest.mark.parametrize("user", [adds_until_one_wins, adds_if_the_baseline_was_unlucky, copies_the_luckiest_arm])
@pytest.mark.parametrize(("planned", "seeds"), [(1, 5), (3, 10)])
def test_arms_added_after_seeing_results_rarely_get_a_false_verdict(user, planned, seeds):
    false = false_verdicts_on_added_arms(user, 2000, planned, seeds)
    print(f"\n{planned} planned, {seeds} seeds, a user who {user.__name__}: a false verdict in {false:.1%}")
    assert false <= 0.05


@pytest.mark.long
def test_a_level_that_only_counts_the_added_arms_would_not_do():
    false = false_verdicts_on_added_arms(adds_until_one_wins, 2000, 1, 10, counting_arms_alone)
    print(f"\nwith Bonferroni's level for the arms so far: {false:.1%}")
    assert false > 0.05


@pytest.mark.parametrize("batches", [[3, 1, 1, 1], [1, 2, 5, 1], [1] * 200])
def test_all_added_arms_together_risk_no_more_than_the_planned_ones(batches):
    arms, risk = [Arm(stage=2, name="baseline", overrides=(), config=None)], []
    for number, size in enumerate(batches):
        arms += [replace(arms[0], added=number)] * size
        risk.append(size * (1 - added_level(arms, 1, 1)))
    assert risk[0] == pytest.approx(0.05) and sum(risk[1:]) == pytest.approx(0.05 * (1 - batches[0] / sum(batches)))
