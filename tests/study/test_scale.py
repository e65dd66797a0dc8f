"""A study of 500 made-up runs, each with 100 steps and 128 items."""

import json
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import pytest

import ablation
from ablation.cli.main import dispatch
from ablation.metrics import StepRecord
from ablation.records import ItemOutcome
from ablation.storage.schema import to_plain

pytestmark = pytest.mark.long

SWEEP = ("optimizer.lr=range(1,51)", "seed=range(10)", "budget.hours=100")


@pytest.fixture(scope="module")
def study(rehearse_in, tmp_path_factory):
    """A run gets as many items right as its learning rate and its seed add up to."""
    play = rehearse_in(tmp_path_factory.mktemp("scale") / "study", *SWEEP)

    def evaluation(right):
        return replace(
            play.EVALUATION, items=tuple(ItemOutcome(str(n), "", (n < right,) * 4, False) for n in range(128))
        )

    play.EVALUATION = evaluation(0)
    play.pass_checks()
    study, line = play.study, {field.name: 1 for field in fields(StepRecord)} | {"outcomes": {}}
    line |= {"reward_terms": {"correct": 1}, "metrics": {}}
    for attempt in play.launch(*play.due()):
        job = study.plan.jobs[attempt.reservation.job]
        right = job.arm.config.optimizer.lr + job.seed
        play.complete(
            attempt, evaluation(right), config=to_plain(job.arm.config), steps=100, held_out_success=right / 128
        )
        steps = (line | {"step": step, "device_seconds": 6.0 * step, "grad_norm": right} for step in range(1, 101))
        (study.job_folder(job) / "steps.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    return play.study


def test_planning_counts_every_run(tiny_model, capsys):
    assert dispatch(["plan", f"model.name={tiny_model}", *SWEEP]) == 0
    assert "500 runs x" in capsys.readouterr().out


def test_every_arm_gets_its_own_difference_and_every_step_its_row(study):
    tables = ablation.load_study(study.folder)
    assert list(tables.comparisons.arm) == [f"optimizer.lr={rate}" for rate in range(2, 51)]
    assert list(tables.comparisons.difference) == pytest.approx([more / 128 for more in range(1, 50)])
    assert (len(tables.runs), len(tables.steps)) == (500, 500 * 100)


@pytest.mark.parametrize(("command", "shown"), [("status", "Runs: 500 completed."), ("report", "report.html")])
def test_a_command_does_not_read_a_file_again_for_each_run(study, monkeypatch, capsys, command, shown):
    opened, real = Counter(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *rest, **more: opened.update([path]) or real(path, *rest, **more))
    assert dispatch([command, str(study.folder)]) == 0 and shown in capsys.readouterr().out
    of_study = [count for path, count in opened.items() if path.is_relative_to(study.folder)]
    assert len(of_study) > 500 and max(of_study) <= 2, opened.most_common(3)
