"""A study that the first release stored and reported, which every later release must open whole."""

import csv
import json
import shutil
from dataclasses import fields
from operator import attrgetter

import pytest

import ablation
from ablation.cli.main import dispatch
from ablation.study.store import read_study


@pytest.fixture(scope="module")
def rebuilt(first_example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "study"
    report_files = shutil.ignore_patterns("report.*", "appendix.md", "verdict.json", "runs.csv", "tables", "figures")
    shutil.copytree(first_example, folder, ignore=report_files)
    assert dispatch(["report", str(folder)]) == 0
    return folder


def test_it_opens_whole(first_example):
    tables = ablation.load_study(first_example)
    assert list(tables.runs.status) == ["completed"] * 55
    assert len(tables.steps) == tables.runs.steps.sum()
    assert len(tables.held_out) >= 55 * 128


def test_its_stored_files_give_the_verdicts_that_were_published(rebuilt, first_example):
    new, kept = (
        json.loads((folder / "verdict.json").read_text(encoding="utf-8")) for folder in (rebuilt, first_example)
    )
    assert (new["finished"], new["winner"]) == (True, kept["winner"])
    assert new["spent_hours"] == pytest.approx(kept["spent_hours"])
    assert len(new["comparisons"]) == 9
    for found, published in zip(new["comparisons"], kept["comparisons"], strict=True):
        assert (found["arm"], found["verdict"]) == (published["arm"], published["verdict"])
        assert found["all_runs_difference"]["mean"] == pytest.approx(published["difference"]["mean"])
        spread = {part: found["spread"][part] for part in published["spread"]}
        assert spread == pytest.approx(published["spread"]) or found["judged_pairs"] < len(found["seeds"])


def test_its_report_compares_the_fast_path_with_trl_at_equal_time_and_at_equal_steps(rebuilt):
    lines = (rebuilt / "appendix.md").read_text(encoding="utf-8").splitlines()
    assert any("fast passed the gate and differs from trl" in line and "at equal device time" in line for line in lines)
    assert any("differs from trainer=trl" in line and "at an equal 20 steps" in line for line in lines)


def test_its_report_is_short_and_says_that_greedy_success_fell_under_trl(rebuilt):
    text = (rebuilt / "report.md").read_text(encoding="utf-8")
    assert len(text.splitlines()) < 300
    assert "the final greedy success of trl moved the other way: it fell from 0.523 to 0.416." in text


def test_its_next_looks_would_start_over_under_todays_scoring_rule(rebuilt):
    comparisons = json.loads((rebuilt / "verdict.json").read_bytes())["comparisons"]
    steps = [found["follow_up"] for found in comparisons if found["follow_up"]]
    assert steps and all(step["rule_changed"] for step in steps)
    assert not any(found["rule_changed"] for found in comparisons)


def test_every_released_column_is_still_written(rebuilt, first_example):
    def columns(path):
        return set(next(csv.reader(path.read_text(encoding="utf-8-sig").splitlines())))

    tables = [first_example / "runs.csv", *first_example.glob("tables/*.csv")]
    assert len(tables) == 9
    for table in tables:
        assert columns(table) <= columns(rebuilt / table.relative_to(first_example)), table.name


def test_every_released_key_of_the_verdict_is_still_written(rebuilt, first_example):
    def keys(value, prefix=""):
        if isinstance(value, list):
            return {key for each in value for key in keys(each, prefix)}
        named = value.items() if isinstance(value, dict) else ()
        return {key for name, each in named for key in (f"{prefix}{name}", *keys(each, f"{prefix}{name}."))}

    new, kept = (keys(json.loads((folder / "verdict.json").read_bytes())) for folder in (rebuilt, first_example))
    assert "comparisons.difference.low" in kept
    assert kept - new == set()


def test_read_study_keeps_its_attributes_and_every_stored_field(first_example):
    study = read_study(first_example)
    run, arm = study.runs[0], study.plan.stage(1)[0]
    attrgetter("winner", "spent_hours", "spending", "base", "gates", "timings", "settlement", "refusal")(study)
    attrgetter("seeds", "config", "hashes", "command", "warnings", "device")(study.plan)
    attrgetter("reservation.job", "reservation.number", "device_seconds", "ending", "log")(study.attempts[0])
    attrgetter("evaluation", "attempts", "share", "mismatch")(run)
    assert study.plan.trains(1) and study.passed(arm) and not (study.exclusion(arm) or study.is_interpreted(arm))
    assert run.matched and len(run.scores("sampled")) == 128
    result = json.loads((run.folder / "result.json").read_bytes())
    assert result.keys() - {field.name for field in fields(run.result)} == {"format_version"}
    step = json.loads((run.folder / "steps.jsonl").read_bytes().splitlines()[0])
    assert {key: getattr(run.steps[0], key) for key in step} == step
