import csv
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from ablation.storage.files import read_lines
from ablation.study.store import read_study


@pytest.mark.long
def test_a_study_keeps_every_failure_runs_what_was_frozen_and_outlives_its_driver(ablate, wait_for, tmp_path):
    folder = tmp_path / "study"
    own = shutil.copytree(ablate.tiny[-1], tmp_path / "own")
    settings = ("study=faulty", "budget.steps=2", "gate.capture=false", "hydra.sweep.dir=study", *ablate.tiny[:-1], own)
    driver = ablate.start("-m", *settings)
    wait_for(lambda: (folder / "settlement.json").exists() and read_study(folder).open_attempts)
    Path(own, "sampling/scripted.yaml").write_text("_target_: no.such.Sampler\n")
    driver.kill()
    resumes = [ablate.start("resume", folder) for _ in range(2)]
    assert [resume.wait(600) for resume in resumes] == [1, 1], resumes[0].output()

    study = read_study(folder)
    assert sorted(attempt.reservation.job for attempt in study.attempts if attempt.last_charge) == sorted(
        set(study.plan.jobs) - {"stage2-baseline-seed0"}  # which is a copy of the winner's run
    )
    with (folder / "runs.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["stage"], row["arm"], row["status"]) for row in csv.DictReader(file)]
    assert sorted(rows) == [
        ("1", "fused", "completed"),
        ("1", "reference", "completed"),
        ("2", "baseline", "completed"),
        ("2", "diverges", "failed"),
        ("2", "runs_out", "failed"),
    ]
    *_, baseline, diverges, runs_out = study.runs
    assert baseline.result.config["kernel"]["name"] == study.winner and baseline.matched
    assert len(baseline.scores("greedy")) == 8 and not (baseline.folder / "model").exists()
    assert diverges.result.diverged and diverges.scores("sampled") == [0] * 8
    assert "Out of memory" in runs_out.result.cause and "scripted.py" in runs_out.result.traceback
    assert json.loads((folder / "verdict.json").read_text())["spent_hours"] == pytest.approx(study.spent_hours)
    assert "report.html" in resumes[0].output() and "--retry-failed" in resumes[0].output()


@pytest.mark.system
def test_a_run_that_is_stopped_killed_and_resumed_ends_as_one_left_alone(ablate, held, tmp_path):
    settings = ("budget.steps=9", "runtime.checkpoint_seconds=0", *ablate.tiny)
    alone, broken = tmp_path / "grid" / "0", tmp_path / "broken"
    ablate.run("-m", "hydra/sweeper=basic", "hydra.sweep.dir=grid", *settings)

    driver = ablate.start("hydra.run.dir=broken", "sampling.holds=[2,5,7]", *settings)
    held(broken, "run.1")
    driver.send_signal(signal.SIGINT)
    assert driver.wait(60) == 130 and "ablate resume" in driver.output()
    stopped = json.loads((broken / "result.json").read_text())
    assert (stopped["status"], stopped["steps"]) == ("interrupted", 2)

    driver = ablate.start("resume", broken)
    worker = held(broken, "run.2")
    with (broken / "steps.jsonl").open("a") as steps:
        steps.write('{"step": 5, "device_sec')
    worker.kill()
    worker = held(broken, "run.3")
    psutil.Process(read_study(broken).attempts[-1].last_charge.process.pid).kill()  # its supervisor
    assert driver.wait(120) == 0, driver.output()
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

    study = read_study(broken)
    (run,) = study.runs
    assert [attempt.ending.status for attempt in run.attempts] == [*["interrupted"] * 3, "completed"]
    assert [bool(attempt.reservation.kept) for attempt in run.attempts] == [False, True, True, True]
    assert sum(study.spending.values()) == pytest.approx(sum(attempt.device_seconds for attempt in study.attempts))
    assert [step.reward for step in run.steps] == [line["reward"] for line in read_lines(alone / "steps.jsonl")]
    assert any(step.grad_norm for step in run.steps)
    assert (broken / "model/model.safetensors").read_bytes() == (alone / "model/model.safetensors").read_bytes()
    assert not (broken / "checkpoint.safetensors").exists()
    assert "already holds results" in ablate.run("hydra.run.dir=broken", *settings, status=2)


@pytest.mark.system
def test_a_target_that_does_not_exist_stops_a_run_with_one_message(ablate, tmp_path):
    printed = ablate.run("kernel=absent", "hydra.run.dir=run", *ablate.tiny, status=2)
    assert "Cannot import _target_ 'scripted.NoSuchKernel'" in printed
    assert not (tmp_path / "run" / "steps.jsonl").exists()


@pytest.mark.system
def test_a_graded_verifier_is_refused_at_planning(ablate, tmp_path):
    graded = "verifier=held", "verifier._target_=scripted.pays_for_the_format"
    others = (word for word in ablate.tiny if word != "verifier=random")
    assert "returned 3" in ablate.run("-m", "seed=0,1,2", "hydra.sweep.dir=study", *graded, *others, status=2)
    assert not (tmp_path / "study" / "ledger").exists()
