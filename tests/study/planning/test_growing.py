"""Real studies that tune, look again and grow."""

import json
import random

import psutil
import pytest
from safetensors.numpy import load_file

from ablation.storage.files import read_lines
from ablation.study.store import read_study
from ablation.tasks.held_out import read_held_out

pytestmark = pytest.mark.long


def kill_during(driver, folder, pattern, wait_for):
    """Kills the driver and all that it started, once a run that matches has a checkpoint."""
    wait_for(lambda: list(folder.glob(f"runs/{pattern}/checkpoint.safetensors")))
    for process in (psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)):
        process.kill()
    driver.wait()
    return {
        path: path.read_bytes()
        for run in read_study(folder).runs
        if run.result.is_final
        for path in run.folder.iterdir()
    }


def test_a_study_killed_in_tuning_and_in_a_later_look_resumes(ablate, wait_for, tmp_path):
    folder = tmp_path / "study"
    arms = (
        "objective=grpo,dr_grpo",
        "seed=0",
        "optimizer.lr=1e-3,1e-2",
        "study.tune=[optimizer.lr]",
        "study.tune_seeds=1",
    )
    design = ("study.metric=curve", "study.looks=2", "budget.run_hours=0.005", "budget.hours=0.1", "eval.dev_items=8")
    slow = ("sampling.pause=0.3", "runtime.checkpoint_seconds=1", "gate.capture=false", "hydra.sweep.dir=study")
    driver = ablate.start("-m", *ablate.tiny, *arms, *design, *slow)
    finished = kill_during(driver, folder, "tune-objective-dr_grpo-*", wait_for)
    finished |= kill_during(ablate.start("resume", folder), folder, "stage2-*-seed1", wait_for)
    ablate.run("resume", folder)

    study = read_study(folder)
    assert finished and all(path.read_bytes() == content for path, content in finished.items())
    assert sum(not run.job.is_tuning for run in study.runs) == 4 and len(study.plan.choices) == 3
    # One slow step after a restart is more than a twentieth of a short run.
    assert all(run.matched for run in study.runs if not run.job.is_short) and study.spent_hours <= 0.1
    for run in study.runs:
        assert [attempt.ending.status for attempt in run.attempts].count("completed") == 1
        assert (run.folder / "held_out.json").exists() != run.job.is_tuning
        if run.job.is_short:  # it is scored at its end alone
            continue
        points = json.loads((run.folder / "curve.json").read_text())["points"]
        finished_by = [sum(step.device_seconds <= point["share"] * 18 for step in run.steps) for point in points[:3]]
        assert [point["step"] for point in points] == [*finished_by, run.result.steps]
    resumed = [run.job for run in study.runs if run.attempts[-1].reservation.kept]
    assert {job.is_tuning for job in resumed} == {True, False}
    assert json.loads((folder / "verdict.json").read_text())["comparisons"][0]["look"] == 2


@pytest.fixture
def digits(tmp_path):
    """A task on which the tiny model can learn: the answer is 7, in the held-out split perhaps another digit."""

    def task(held_out_answer):
        numbers = random.Random(0).sample(range(1000, 9999), 96)
        for index, (split, answer) in enumerate({"train": 7, "dev": 7, "held_out": held_out_answer}.items()):
            rows = "".join(f"digit {number},{answer}\n" for number in numbers[index::3])
            (tmp_path / f"{split}.csv").write_text("question,answer\n" + rows)
        files = (f"task.{split}={tmp_path / split}.csv" for split in ("train", "dev", "held_out"))
        stops = f"decoding.stop={[str(digit) for digit in range(10)]}"
        return (
            "task=file",
            *files,
            "task.chat=false",
            "verifier=number",
            "decoding.max_tokens=8",
            stops,
            "budget.steps=6",
        )

    return task


def test_changing_every_held_out_answer_changes_no_tuning_choice(ablate, digits, tmp_path):
    found = []
    for answer in 7, 3:
        tuning = ("optimizer.lr=0,1e-2", "study.tune=[optimizer.lr]", "study.tune_seeds=1", "gate.capture=false")
        ablate.run("-m", ablate.tiny[0], *digits(answer), *tuning, f"hydra.sweep.dir=study{answer}")
        study = read_study(tmp_path / f"study{answer}")
        tried, (run,) = (runs_of(*study.plan.stage(2)) for runs_of in (study.tuning_runs_of, study.runs_of))
        chosen = json.loads((tmp_path / f"study{answer}" / "verdict.json").read_text())["tuned"]
        found.append((chosen, [each.result.dev_success for each in tried], run.result))
    (chosen, on_dev, result), (other_chosen, other_on_dev, other_result) = found
    assert chosen == other_chosen == {"baseline": {"optimizer.lr": 0.01}} and on_dev == other_on_dev
    # Held-out success would have chosen otherwise: what the second study learns is wrong there.
    assert result.held_out_success > result.base_held_out_success
    assert other_result.held_out_success < other_result.base_held_out_success


def test_optuna_gets_dev_success_and_no_held_out_item(ablate, digits, tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"
    ablate.run("-m", *search, ablate.tiny[0], *digits(3), "optimizer.lr=interval(5e-3,1e-2)", "hydra.sweep.dir=search")
    runs = [read_study(tmp_path / "search" / trial).runs[0] for trial in "01"]
    best = max(run.result.dev_success for run in runs)
    assert f"best_value: {best}" in (tmp_path / "search" / "optimization_results.yaml").read_text() and best > 0.2
    for run in runs:
        assert run.result.held_out_success is run.result.base_held_out_success is None
        assert not read_held_out(run.folder / "splits")
    assert "read no held-out item" in ablate.run("report", runs[0].folder)


@pytest.mark.parametrize("setting", ["trainer=trl", "runtime.devices=2"])
def test_with_fixed_steps_the_curve_changes_no_weight(ablate, digits, tmp_path, setting):
    for metric in "sampled", "curve":
        settings = (setting, "optimizer.lr=1e-2", "runtime.device=cpu", "runtime.threads=1", f"study.metric={metric}")
        ablate.run(ablate.tiny[0], *digits(7), *settings, f"hydra.run.dir={metric}")
    plain, curved = (load_file(tmp_path / metric / "model/model.safetensors") for metric in ("sampled", "curve"))
    assert all((plain[name] == curved[name]).all() for name in plain)
    assert any(line["grad_norm"] for line in read_lines(tmp_path / "curve" / "steps.jsonl"))
    (run,), (twin,) = (read_study(tmp_path / metric).runs for metric in ("curve", "sampled"))
    by_mark = [sum(point.scores) / len(point.scores) for point in run.curve.points]
    assert run.result.held_out_success == pytest.approx(sum(by_mark) / 4) and by_mark[0] < by_mark[-1]
    assert run.result.final_success == pytest.approx(by_mark[-1]) == twin.result.held_out_success
