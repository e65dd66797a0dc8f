"""pass@K as a study's metric, and pass@k against k in its report."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import ablation
from ablation.analysis.forecast import read_prior
from ablation.config import StudyConfig
from ablation.errors import UsageError
from ablation.records import Evaluation, ItemOutcome
from ablation.report.build import write_report

pytestmark = pytest.mark.usefixtures("blank_figures")


def answering(made, rights, samples=4, family=lambda index: ""):
    """`rights` gives an item's right samples, from the success that a run is asked to have and the item's index."""

    def evaluation(success):
        counts = (rights(success, index) for index in range(made.items))
        rows = (tuple(sample < count for sample in range(samples)) for count in counts)
        items = tuple(ItemOutcome(str(n), "", row, any(row), family(n)) for n, row in enumerate(rows))
        whole = Evaluation(items, {"right": 1}, (), 1.0)
        return replace(whole, suites={"extra": whole})

    made.evaluation = evaluation
    return made.check()


def sharpening(success, index):
    """Above a half, a run is always right on that share of the items. Below, it is right once on nearly all."""
    return 4 * (index < round(200 * success)) if success > 0.5 else int(index >= round(100 * success) - 20)


@pytest.fixture(scope="module")
def sharpened(make_study):
    made = answering(make_study(stage2=["baseline", "sharp"], study={"metric": "pass@3"}), sharpening)
    return made.train(baseline=[0.2, 0.22, 0.24], sharp=[0.55, 0.56, 0.57])


def test_the_verdict_and_the_suites_are_on_the_metric_though_sampled_success_says_otherwise(sharpened):
    said = " ".join(write_report(sharpened.folder).sentences)
    verdict = json.loads((sharpened.folder / "verdict.json").read_bytes())
    (found,) = verdict["comparisons"]
    assert (verdict["metric"], verdict["base_held_out_success"], found["verdict"]) == ("pass@3", 0.75, "worse")
    assert found["difference"]["mean"] == pytest.approx(0.56 - 0.75 * 0.99)
    assert [row["success"] for row in verdict["suites"]] == pytest.approx([0.75 * 0.99, 0.56])
    assert "held-out pass@3 success" in said and "final sampled success of sharp moved the other way" in said


def test_the_table_has_each_k_with_the_interval_of_the_scoreboard(sharpened):
    tables = ablation.load_study(sharpened.folder)
    rows, arms = tables.success.set_index("arm"), tables.arms.set_index("arm")
    assert list(rows.loc["base model", ["sampled", "pass@2", "pass@3", "pass@4"]]) == [0.25, 0.5, 0.75, 1]
    assert 0.98 < rows.loc["base model", "pass@4_low"] < rows.loc["base model", "pass@4_high"] == pytest.approx(1)
    for end in "", "_low", "_high":
        assert rows.loc["sharp", f"pass@3{end}"] == pytest.approx(arms.loc["sharp", f"success_interval{end}"])


def test_an_earlier_study_is_a_prior_for_the_ks_that_it_can_measure(sharpened):
    def prior(metric):
        return read_prior(StudyConfig(prior=str(sharpened.folder), metric=metric))

    assert prior("pass@4").seed == pytest.approx(0.02) and prior("pass@2").seed == pytest.approx(0.015)
    with pytest.raises(UsageError, match="samples=4, which is too few to measure pass@5"):
        prior("pass@5")


def test_variants_count_once_and_a_diverged_run_scores_zero(make_study, blank_figures):
    made = make_study(stage2=["baseline", "arm"], items=20, study={"metric": "pass@2"})
    answering(made, lambda _, index: 4 * (index > 0), family=lambda index: "1" if index > 1 else "")
    rows = ablation.load_study(made.train(baseline=[0.5] * 3, arm=[0.5, None]).folder).success
    assert (list(rows["items"]), list(rows["pass@2"])) == ([2, 2, 2], [0.5, 0.5, 0.25])
    assert list(rows["pass@2_low"].isna()) == [False, False, True]  # two seeds are too few
    assert "on 2 items, in 20 variants" in write_report(made.folder).html.read_text(encoding="utf-8")


@pytest.mark.parametrize("samples", [0, 1, 2])
def test_the_figure_takes_two_samples_and_the_report_says_how_they_were_drawn(make_study, samples):
    made = make_study(stage2=["baseline", "arm"], items=20, eval={"samples": samples, "top_p": 0.9})
    answering(made, lambda _, index: index % 3, samples).train(baseline=[0.5] * 3, arm=[None])
    page = write_report(made.folder).html.read_text(encoding="utf-8")
    assert ("top-p of 0.9" in page) == (samples > 0)
    assert (made.folder / "figures" / "stage2-pass-at-k.svg").exists() == (samples == 2)
    stored = pd.read_csv(made.folder / "tables" / "success.csv")
    assert stored.greedy.notna().all() and stored.sampled.notna().all() == (samples > 0)
