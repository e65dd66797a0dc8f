"""A job is completed only by its stored result, and one whose files are damaged does not close the study."""

import json
import sys

import pytest

from ablation.cli.main import dispatch
from ablation.cli.terminal import Terminal
from ablation.errors import UsageError
from ablation.runner import conclude
from ablation.study.jobs import worker
from ablation.study.launch.control import reopen
from ablation.study.launch.schedule import close
from ablation.study.record.ledger import Ending
from ablation.study.store import Sweep

pytestmark = pytest.mark.usefixtures("blank_figures")

DESIGN = ("objective=grpo,dr_grpo", "seed=0,1,2", "budget.run_hours=0.1")


@pytest.fixture
def finished(rehearse):
    play = rehearse("kernel=reference,fused", *DESIGN, "budget.hours=2")
    play.pass_checks()
    play.train(lambda job: 0.5)
    return play


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def status_of(study, name, capsys):
    capsys.readouterr()
    assert dispatch(["status", str(study.folder)]) == 0
    return next(line for line in capsys.readouterr().out.splitlines() if line.startswith(f"{name} "))


def test_a_reward_that_exits_fails_its_run_and_is_named(rehearse, monkeypatch):
    def reward(*_):
        sys.exit(0)

    play = rehearse()
    play.pass_checks()
    monkeypatch.setattr("ablation.study.jobs.training.run_job", reward)
    monkeypatch.setattr(worker, "DeviceWatch", object)  # its thread lasts as long as the process
    (attempt,) = play.launch(*play.due())
    ending = worker.work(play.study, attempt, 0.0)
    assert ending.status == "failed" and f"reward called sys.exit(0) at {__file__}" in ending.cause


@pytest.mark.parametrize("is_recorded", [False, True], ids=["it ends so", "its ledger already says so"])
def test_a_run_without_a_result_has_failed_and_the_others_go_on(rehearse, capsys, is_recorded):
    play = rehearse(*DESIGN)
    play.pass_checks()
    (attempt,) = play.launch(name := play.due()[0])
    if is_recorded:
        play.end(attempt, 1.0)
    else:
        close(play.study, attempt, Ending(status="completed"))
        assert play.study.attempts[-1].ending.status == "failed"
    assert len(play.train(lambda job: 0.5)) == 5
    assert {"failed", "result"} <= set(status_of(play.study, name, capsys).split())
    assert conclude(Sweep.of(play.study), Terminal()) == 1 and "--retry-failed" in capsys.readouterr().out
    reopen(play.study, retry_failed=True)
    assert play.due() == [name]


def test_a_check_without_a_result_has_failed(rehearse):
    play = rehearse()
    close(play.study, *play.launch("base"), Ending(status="completed"))
    assert "no result is stored" in play.study.refusal


@pytest.mark.parametrize("name", ["result.json", "held_out.json"])
def test_a_damaged_run_fails_alone_and_can_be_run_again(finished, capsys, name):
    run, spent = finished.study.runs[-1], finished.study.spent_hours
    cut(run.folder / name)
    assert f"{name} is damaged" in status_of(finished.study, run.job.name, capsys)
    assert [each.result.status for each in finished.study.runs] == ["completed"] * 11 + ["failed"]
    assert conclude(Sweep.of(finished.study), Terminal()) == 1 and finished.study.spent_hours == spent
    reopen(finished.study, retry_failed=False)
    assert finished.due() == [] and (run.folder / "result.json").exists()
    reopen(finished.study, retry_failed=True)
    assert not (run.folder / "result.json").exists()
    assert finished.train(lambda job: 0.5) == [run.job] and conclude(Sweep.of(finished.study), Terminal()) == 0


@pytest.mark.parametrize("name", ["gate-kernel-fused", "timing"])
def test_a_damaged_check_can_be_run_again_after_the_winner_is_fixed(finished, capsys, name):
    cut(finished.study.folder / "checks" / name / "result.json")
    assert "result.json is damaged" in status_of(finished.study, name, capsys)
    assert dispatch(["report", str(finished.study.folder)]) == 0
    reopen(finished.study, retry_failed=True)
    assert finished.due() == [name]


@pytest.mark.parametrize("name", ["ended.json", "reserved.json"])
def test_a_whole_result_and_its_cost_outlast_damage_to_the_ledger(finished, capsys, name):
    run, spent = finished.study.runs[-1], finished.study.spent_hours
    cut(run.attempts[-1].folder / name)
    assert "completed" in status_of(finished.study, run.job.name, capsys)
    assert conclude(Sweep.of(finished.study), Terminal()) == 0 and finished.study.spent_hours == spent


def test_an_unfinished_run_whose_ending_is_damaged_can_be_run_again(rehearse, capsys):
    play = rehearse()
    play.pass_checks()
    (attempt,) = play.launch(name := play.due()[0])
    play.end(attempt, 1.0, "interrupted")
    cut(attempt.folder / "ended.json")
    assert "ended.json is damaged" in status_of(play.study, name, capsys)
    reopen(play.study, retry_failed=True)
    assert play.due() == [name]


def test_neither_another_layout_nor_a_later_format_is_damage(finished):
    run = finished.study.runs[0]
    for path in run.folder / "held_out.json", run.folder / "result.json":
        path.write_text(json.dumps(record := json.loads(path.read_text())))
    assert finished.study.runs[0].result == run.result
    path.write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(UsageError, match="later release"):
        dispatch(["status", str(finished.study.folder)])
