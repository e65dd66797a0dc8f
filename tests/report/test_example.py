"""The example study is also a stored study that every later release must open whole."""

import json
import shutil
from pathlib import Path

import pytest

import ablation
from ablation.cli.main import dispatch

EXAMPLE = Path(__file__).parents[2] / "multirun" / "example"


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "study"
    report_files = shutil.ignore_patterns("report.*", "verdict.json", "runs.csv", "tables", "figures")
    shutil.copytree(EXAMPLE, folder, ignore=report_files)
    assert dispatch(["report", str(folder)]) == 0
    return folder


def test_it_opens_whole():
    tables = ablation.load_study(EXAMPLE)
    assert list(tables.runs.status) == ["completed"] * 55
    assert len(tables.steps) == tables.runs.steps.sum()
    assert len(tables.held_out) >= 55 * 128


def test_its_stored_files_give_the_verdicts_that_were_published(rebuilt):
    new, kept = (json.loads((folder / "verdict.json").read_text(encoding="utf-8")) for folder in (rebuilt, EXAMPLE))
    assert (new["finished"], new["winner"]) == (True, kept["winner"])
    assert new["spent_hours"] == pytest.approx(kept["spent_hours"])
    assert len(new["comparisons"]) == 9
    for found, published in zip(new["comparisons"], kept["comparisons"], strict=True):
        assert (found["arm"], found["verdict"]) == (published["arm"], published["verdict"])
        assert found["difference"] == pytest.approx(published["difference"])


def test_its_report_compares_the_fast_path_with_trl_at_equal_time_and_at_equal_steps(rebuilt):
    lines = (rebuilt / "report.md").read_text(encoding="utf-8").splitlines()
    assert any("fast passed the gate and differs from trl" in line and "at equal device time" in line for line in lines)
    assert any("differs from trainer=trl" in line and "at an equal 20 steps" in line for line in lines)
