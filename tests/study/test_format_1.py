"""`format_1/study` was stored by the first release, and must always resume.

Its second run was stopped with a checkpoint after 5 of 8 steps. `format_1/finished` is what that release then made of
the run. The model lies in a hub cache, so that the plan names no path. Logs and all but the last charges are left out.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ablation.storage.files import read_lines
from ablation.study.store import read_study

STORED = Path(__file__).parent / "format_1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(shutil.copytree(STORED / "hub", tmp_path / "hub")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return shutil.copytree(STORED / "study", tmp_path / "study")


@pytest.mark.processes
def test_it_resumes_with_its_weights_optimizer_sampler_and_spent_time(ablate, folder):
    before = read_study(folder)
    done, stopped = before.runs
    kept, untouched = before.kept_seconds(stopped.job), (folder / "plan.json", done.folder / "result.json")
    stored = [path.read_bytes() for path in untouched]
    assert (stopped.result.status, stopped.result.steps) == ("interrupted", 5) and kept > 0

    ablate.run("resume", folder)

    after = read_study(folder)
    run = after.runs[1]
    assert [path.read_bytes() for path in untouched] == stored
    assert len(after.attempts) == len(before.attempts) + 1
    here, there = run.result.hardware["device"], done.result.hardware["device"]
    assert run.mismatch == (None if here == there else f"It ran on {here}, and most runs on {there}.")
    assert run.attempts[-1].reservation.kept == kept < run.steps[5].device_seconds
    assert after.spent_hours == pytest.approx(before.spent_hours + run.attempts[-1].device_seconds / 3600)
    # Another sampler state would draw other problems, and a fresh optimizer would move each weight by about 1e-3.
    released = read_lines(STORED / "finished" / "steps.jsonl")
    assert [step.grad_norm for step in run.steps] == pytest.approx([line["grad_norm"] for line in released], rel=1e-4)
    weights = load_file(run.folder / "model" / "model.safetensors")
    for name, expected in load_file(STORED / "finished" / "model.safetensors").items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-5)
