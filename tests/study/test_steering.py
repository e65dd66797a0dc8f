"""`ablate drop`, `ablate status` and `study.detect`, on real plans and ledgers whose runs the tests play."""

import json
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest

from ablation.analysis.findings import draw_findings
from ablation.analysis.progress import seconds_left
from ablation.cli.main import dispatch
from ablation.cli.terminal import Terminal
from ablation.errors import UsageError
from ablation.metrics import StepRecord
from ablation.runner import conclude
from ablation.storage.files import append_line
from ablation.study.store import Sweep, read_study

pytestmark = pytest.mark.usefixtures("blank_figures")

ARMS = ("objective=grpo,dr_grpo,dapo", "seed=0,1,2", "budget.run_hours=0.01", "budget.contingency=0")


def undecided(job):
    return 0.5 if job.arm.name == "objective=grpo" else (0.4, 0.6)[job.seed % 2]


def started(rehearse, *overrides, runs=3):
    play = rehearse(*ARMS, *overrides)
    play.pass_checks()
    play.train(undecided, runs=runs)
    return play


def drop(play, *words):
    return dispatch(["drop", str(play.study.folder), *words])


def test_a_dropped_arm_keeps_its_runs_and_its_share_and_its_hours_buy_a_look(rehearse, capsys):
    play = started(rehearse, "study.looks=2", "budget.hours=0.17")
    running, other = play.launch("stage2-objective-dapo-seed1", "stage2-objective-grpo-seed1")
    assert drop(play, "objective=dapo") == 0 and "keeps 1 finished run(s)" in capsys.readouterr().out
    assert [attempt.stop_file.exists() for attempt in (running, other)] == [True, False]
    play.end(running, 1.0, "interrupted", cause="It was asked to stop.")
    play.complete(other)
    assert {job.arm.name for job in play.train(undecided)} == {"objective=grpo", "objective=dr_grpo"}
    study = play.study
    kept, dropped = draw_findings(study).comparisons.values()
    assert (kept.look, kept.confidence) == (2, 1 - 0.05 / (2 * 2))
    assert (dropped.verdict, dropped.dropped, dropped.is_open) == (None, True, False)
    assert [run.result.status for run in study.runs_of(study.plan.arms[-1])] == ["completed", "skipped", "skipped"]
    assert conclude(Sweep.of(study), Terminal()) == 0 and "It was dropped" in capsys.readouterr().out


def test_without_the_drop_that_look_is_not_bought(rehearse):
    assert len(started(rehearse, "study.looks=2", "budget.hours=0.17", runs=None).study.runs) == 9


def test_a_drop_between_looks_keeps_the_last_verdict_and_stops_the_baseline_with_the_last_arm(rehearse):
    play = started(rehearse, "study.looks=2", runs=9 + 3)
    for arm in "objective=dapo", "objective=dr_grpo":
        drop(play, arm)
    assert not play.due()
    verdict = json.loads((play.study.folder / "verdict.json").read_text())
    assert verdict["finished"] and {(each["look"], each["verdict"]) for each in verdict["comparisons"]} == {
        (1, "inconclusive")
    }


def test_a_drop_keeps_a_verdict_that_stood_despite_a_failed_run(rehearse):
    play = rehearse(*ARMS, "seed=range(8)").with_items(32)
    play.pass_checks()
    play.end(*play.launch("stage2-objective-dapo-seed1"), 1.0, "failed", cause="boom")
    play.train(lambda job: (0.05 if job.arm.name == "objective=dapo" else 0.9) + job.seed / 100)
    drop(play, "objective=dapo")
    findings = draw_findings(play.study)
    assert findings.comparisons[2, "objective=dapo"].verdict == "worse" and not findings.unfinished_runs
    assert conclude(Sweep.of(play.study), Terminal()) == 0


def test_the_winner_that_stage_2_runs_on_cannot_be_dropped(rehearse):
    play = rehearse("kernel=reference,fused", *ARMS)
    play.pass_checks(step_seconds={"kernel=reference": (2.0, 2.1, 2.0), "kernel=fused": (1.0, 1.1, 1.0)})
    with pytest.raises(UsageError, match="won stage 1"):
        drop(play, "kernel=fused")


def test_an_arm_can_be_dropped_while_it_is_tuned(rehearse):
    play = started(rehearse, "optimizer.lr=1e-5,2e-5", "study.tune=[optimizer.lr]", runs=1)
    drop(play, "objective=dapo")
    assert [job.arm.name for job in play.train(undecided) if not job.is_tuning] == [
        "objective=grpo",
        "objective=dr_grpo",
    ] * 3


@pytest.mark.parametrize(
    ("arm", "message"),
    [("objective=grpo", "is the baseline"), ("objective=dapp", "Did you mean"), ("objective=dr_grpo", "Drop .* first")],
)
def test_what_cannot_be_dropped_changes_nothing(rehearse, stored, arm, message):
    play = rehearse(*ARMS, "study.against=previous")
    before = stored(play.study.folder)
    with pytest.raises(UsageError, match=message):
        drop(play, arm)
    assert stored(play.study.folder) == before


KILLED_AT = """
import os, pathlib, signal, sys
from ablation.cli.main import dispatch

setattr(pathlib.Path, sys.argv[1], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
dispatch(["drop", sys.argv[2], "objective=dapo"])
"""


def test_a_kill_during_a_drop_loses_nothing_and_the_same_command_finishes_it(rehearse, stored):
    play = started(rehearse)
    (running,) = play.launch("stage2-objective-dapo-seed1")
    before = stored(folder := play.study.folder)
    for moment, dropped in ("rename", set()), ("touch", {"2/objective=dapo"}):
        assert subprocess.run([sys.executable, "-c", KILLED_AT, moment, folder]).returncode == -signal.SIGKILL
        assert before.items() <= stored(folder).items() and read_study(folder).plan.dropped == dropped
    assert drop(play, "objective=dapo") == 0 and running.stop_file.exists() and len(play.study.plan.additions) == 1


def test_status_gives_each_arms_runs_its_reward_and_the_finish(rehearse, capsys):
    play = started(rehearse, "study.workers=2", runs=0)
    play.train(undecided, runs=4)
    (attempt,) = play.launch("stage2-objective-dapo-seed1")
    for step, reward in enumerate((0.1, 0.2, 0.3, 0.7), 1):
        line = {field.name: 1 for field in fields(StepRecord)} | {"outcomes": {}, "reward_terms": {}, "metrics": {}}
        (folder := play.study.folder / "runs" / attempt.reservation.job).mkdir(exist_ok=True)
        append_line(
            folder / "steps.jsonl", line | {"step": step, "reward": reward, "constant_terms": {}, "graded_scores": []}
        )
    assert seconds_left(play.study) == [41.0] * 5
    dispatch(["status", str(play.study.folder)])
    shown = re.sub(" +", " ", capsys.readouterr().out)
    assert "2 grpo 2 of 3 0.500 0.50 0.50" in shown and "2 dapo 1 of 3 0.10 -> 0.70 0.400" in shown
    assert re.search(r"Finish: \d{4}-.*, in about 0:01:42, at 2 run", shown)


def test_watching_follows_the_study_to_its_end(rehearse, capsys, monkeypatch):
    play = started(rehearse, runs=7)
    attempts = play.launch(*play.due())
    monkeypatch.setattr("ablation.cli.status._LOG_SECONDS", 0)
    clock = SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda _: play.complete(attempts.pop()))
    monkeypatch.setattr("ablation.cli.status.time", clock)
    assert dispatch(["status", str(play.study.folder), "--watch"]) == 0
    assert re.findall(r"Runs: (\d) completed", capsys.readouterr().out) == ["7", "8", "9"]


@pytest.mark.parametrize("looks", [1, 2])
def test_the_design_for_a_wanted_difference_detects_it_within_its_hours(tiny_model, capsys, looks):
    def planned(*overrides):
        shared = f"model.name={tiny_model}", "objective=grpo,dr_grpo", "study.prior=0.05", f"study.looks={looks}"
        assert dispatch(["plan", *shared, *overrides]) == 0
        return capsys.readouterr().out

    def last_look(shown):
        return re.findall(r"^2 +\d +\d+ +(0\.\d+)(.*)", shown, re.MULTILINE)[-1]

    seeds, *advice = shlex.split(planned("study.detect=0.06").partition("Give: ")[2].partition("\n")[0])
    detects, cost = last_look(planned(seeds, *advice))
    assert float(detects) <= 0.06 and (looks == 1 or "within this budget" in cost)
    fewer = re.sub(r"\d+(?=\))", lambda count: str(int(count[0]) - 1), seeds)
    assert float(last_look(planned(fewer, *advice))[0]) >= 0.06
