import re
import shutil

import numpy as np
import pytest

from ablation.analysis.forecast import read_prior
from ablation.analysis.verdicts import rule
from ablation.cli.main import dispatch
from ablation.config import StudyConfig
from ablation.errors import UsageError
from ablation.stats.intervals import spread


@pytest.fixture
def forecast(tiny_model, capsys):
    """The rows that `ablate plan` prints: look, seeds, the difference it detects, and the seeds that halve it."""

    def plan(*overrides):
        assert (
            dispatch(["plan", f"model.name={tiny_model}", "objective=grpo,dr_grpo", "budget.hours=9", *overrides]) == 0
        )
        rows = re.findall(r"^2 +(\d+) +(\d+) +(?:\S+ to )?([\d.]+) +(\d+) seeds", capsys.readouterr().out, re.MULTILINE)
        return [tuple(map(float, row)) for row in rows]

    return plan


def test_the_difference_that_plan_names_is_detected_four_times_in_five(forecast):
    _, (look, seeds, difference, _) = forecast("seed=range(5)", "study.looks=2", "study.prior=0.05")
    runs = np.random.default_rng(0).normal(0.5, 0.05, (1000, 2, 10, 1))
    power = np.mean([rule(usual, own + difference, 0.975, 0.0).verdict == "better" for usual, own in runs])
    assert (look, seeds) == (2, 10) and 0.76 < power < 0.84


def test_the_seeds_that_plan_names_halve_it(forecast):
    [(_, _, difference, seeds)] = forecast("seed=range(5)")
    enough, fewer = (forecast(f"seed=range({count:.0f})")[0][2] for count in (seeds, seeds - 1))
    assert enough <= difference / 2 < fewer


def test_without_a_prior_the_forecast_is_a_range_and_few_items_are_named(tiny_model, capsys):
    def plan(*overrides):
        dispatch(["plan", f"model.name={tiny_model}", "objective=grpo,dr_grpo", "seed=range(5)", *overrides])
        return capsys.readouterr().out

    shown = plan("eval.items=148")
    assert "0.039 to 0.085" in shown and " 0.092 to 0.200 " in shown
    assert "148 held-out items are too few" in shown and "that takes 149" in shown
    assert "too few" not in plan("eval.items=149")


def test_an_earlier_study_gives_the_spread_that_it_measured(forecast, first_example, tmp_path):
    prior = read_prior(StudyConfig(prior=str(first_example)))
    assert 0.04 < prior.seed < 0.06 and prior.item > 0
    assert forecast("seed=range(5)", f"study.prior={first_example}") != forecast("seed=range(5)")
    shutil.copy(first_example / "plan.json", tmp_path)
    with pytest.raises(UsageError, match="no comparison on 3 seeds"):
        read_prior(StudyConfig(prior=str(tmp_path)))


def test_the_spread_on_fewer_items_is_that_of_evaluating_fewer():
    rng = np.random.default_rng(0)
    table = rng.normal(0, 0.05, (4000, 1)) + rng.normal(0, 0.3, (4000, 64))
    whole, part = (spread(np.zeros_like(each), each) for each in (table, table[:, :16]))
    assert whole.on_items(16).seed == pytest.approx(part.seed, rel=0.03) and part.seed > 1.4 * whole.seed


def test_planning_sizes_the_evaluation_from_an_earlier_studys_spread(tiny_model, first_example, capsys):
    dispatch(["plan", f"model.name={tiny_model}", "objective=grpo,dapo", "seed=0,1,2", f"study.prior={first_example}"])
    items = int(re.search(r"eval.items=(\d+) would widen", capsys.readouterr().out)[1])
    prior = read_prior(StudyConfig(prior=str(first_example)))
    fewer, advised, planned = (prior.design(3, count).half_width(0.95) for count in (items - 1, items, 128))
    assert advised <= 1.05 * planned < fewer
