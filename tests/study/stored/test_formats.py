"""A study of each released format, which `make_fixture.py` stored with that release's own code."""

import csv
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ablation.cli.main import dispatch
from ablation.errors import UsageError
from ablation.storage.migrations import FORMAT_VERSION
from ablation.study.launch.forking import fork_server
from ablation.study.planning.frozen import check_unchanged
from ablation.study.record.doctor import implementation_key
from ablation.study.store import read_study

pytestmark = pytest.mark.usefixtures("blank_figures")

HERE = Path(__file__).parent
REPORT = ("verdict.json", "runs.csv", "tables")


@pytest.fixture(params=range(1, FORMAT_VERSION))
def version(request, tmp_path, monkeypatch):
    """Unpacks `stopped` and `finished` into `tmp_path`, and lets commands find their model and the user's module."""
    with tarfile.open(HERE / f"format_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    hub = str(shutil.copytree(HERE / "hub", tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert json.loads((tmp_path / "stopped" / "plan.json").read_bytes())["format_version"] == request.param
    return request.param


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_it_gives_its_status_and_the_report_that_its_release_gave(version, tmp_path, stored, capsys):
    folder, published = tmp_path / "finished", tmp_path / "published"
    published.mkdir()
    for name in REPORT:
        (folder / name).rename(published / name)
    before, runs = stored(tmp_path), table(published / "runs.csv")

    assert dispatch(["status", str(tmp_path / "stopped")]) == 0 and "interrupted" in capsys.readouterr().out
    assert dispatch(["status", str(folder)]) == 0 and f"Runs: {len(runs)} completed." in capsys.readouterr().out
    assert stored(tmp_path) == before
    assert dispatch(["report", str(folder)]) == 0
    assert before.items() <= stored(tmp_path).items()

    for then, now in zip(runs, table(folder / "runs.csv"), strict=True):
        assert then.items() <= now.items()
    new, old = (json.loads((each / "verdict.json").read_bytes()) for each in (folder, published))
    assert (new["finished"], new["winner"], new["spent_hours"]) == (True, old["winner"], old["spent_hours"])
    for now, then in zip(new["comparisons"], old["comparisons"], strict=True):
        same = "arm", "confidence", "refused", "seed_differences", "step_cost"
        assert [now[key] for key in same] == [then[key] for key in same]


def test_its_plan_is_todays(version, tmp_path):
    plan = read_study(tmp_path / "finished").plan
    for arm in plan.arms:
        assert all(part.resolve() for config in arm.configs for _, part in config.components())
    sampling = plan.arm(2, "strided").config.sampling
    assert (sampling.options, sampling.temperature) == ({"temperature": -3}, None)
    if version >= 4:
        assert plan.sizing.corrections.keys() == {implementation_key(arm.config) for arm in plan.stage(1)}


def test_an_edit_of_its_arms_is_still_noticed(version, tmp_path):
    path = tmp_path / "stopped" / "plan.json"
    check_unchanged(read_study(path.parent))
    path.write_text(path.read_text().replace('"temperature": -3', '"temperature": -2'))
    with pytest.raises(UsageError, match=r"The arms of the plan .* have changed"):
        check_unchanged(read_study(path.parent))


def test_it_takes_another_arm(version, tmp_path, play, extend):
    played = play(read_study(tmp_path / "finished"))
    assert extend(played, "objective=dapo", "budget.hours=2", "--config-dir", str(tmp_path / "options")) == 0
    played.train(lambda job: 0.5)
    study = played.study
    added = study.runs_of(study.plan.arm(2, "objective=dapo"))
    assert [run.result.status for run in added] == ["completed"]
    check_unchanged(study)


def test_its_own_verifier_keeps_its_rule_and_a_stored_hash_is_an_old_one(version, tmp_path, play, extend, capsys):
    study = read_study(tmp_path / "finished")
    assert not any(study.is_outdated(run.result) for run in study.runs)
    if version == 1:  # it stored no rule
        return
    for path in study.folder / "base.json", *study.folder.glob("runs/*/result.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"scoring_rule": "0123456789ab"}))
    played = play(study)
    old = played.study.runs
    assert extend(played, "budget.hours=2", "--stage", "1") == 0
    assert "so the baseline runs again" in capsys.readouterr().out
    study, look = played.study, played.study.plan.waves[-1]
    assert study.runs[: len(old)] == old and look.arms[0] == study.plan.stage(1)[0].name
    assert len(study.waiting_runs) == len(look.arms) * len(look.seeds)


@pytest.fixture
def folder(version, tmp_path):
    """The stopped study. Its commands share one start of the libraries."""
    with fork_server(read_study(tmp_path / "stopped")):
        yield tmp_path / "stopped"


@pytest.mark.system
def test_it_resumes_to_the_weights_that_its_release_reached_and_is_extended(folder, tmp_path, stored):
    before, released = read_study(folder), read_study(tmp_path / "finished")
    stopped, waiting = before.runs[-2:]
    kept, steps = before.kept_seconds(stopped.job), stopped.result.steps
    assert stopped.result.status == "interrupted" and 0 < steps < 8 and kept > 0 and not waiting.attempts
    untouched = {folder / "plan.json": (folder / "plan.json").read_bytes()}
    for run in before.runs[:-2]:
        untouched |= stored(run.folder)

    assert dispatch(["resume", str(folder)]) == 0

    after = read_study(folder)
    run = after.runs[-2]
    new = [attempt for attempt in after.attempts if attempt not in before.attempts]
    assert len(new) == 2 and run.attempts[-1].reservation.kept == kept < run.steps[steps].device_seconds
    assert after.spent_hours == pytest.approx(before.spent_hours + sum(each.device_seconds for each in new) / 3600)
    here, there = run.result.hardware["device"], after.runs[0].result.hardware["device"]
    assert run.mismatch == (None if here == there else f"It ran on {here}, and most runs on {there}.")
    # Another sampler state would draw other problems, and a fresh optimizer would move each weight by about 1e-3.
    twins = {twin.job.name: twin for twin in released.runs}
    for each in after.runs[-2:]:
        expected = [step.grad_norm for step in twins[each.job.name].steps]
        assert [step.grad_norm for step in each.steps] == pytest.approx(expected, rel=1e-4) and any(expected)
    weights = load_file(run.folder / "model" / "model.safetensors")
    for name, expected in load_file(twins[run.job.name].folder / "model" / "model.safetensors").items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-5)

    assert dispatch(["extend", str(folder), "--stage", "1"]) == 0

    extended = read_study(folder)
    added = [(run.result.arm, run.result.status, run.result.steps) for run in extended.runs[len(after.runs) :]]
    assert added == [(arm, "completed", 8) for arm in ("native", "trl_head", "trl")] * 2
    assert untouched.items() <= stored(folder).items()
    verdict = json.loads((folder / "verdict.json").read_bytes())
    assert verdict["finished"] and not any(comparison["refused"] for comparison in verdict["comparisons"])
