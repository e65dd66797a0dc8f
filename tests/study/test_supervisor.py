"""The real supervisor, over small programs that stand in for a worker's ways of dying."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from ablation.study.launch.supervisor import Supervisor
from ablation.study.record.processes import STOP_SIGNALS

pytestmark = pytest.mark.processes

HANG = "import time; time.sleep(600)"


@pytest.fixture
def supervise(monkeypatch):
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    monkeypatch.setattr("ablation.study.launch.supervisor.own_age", lambda: 0.0)

    def run(play, attempt, program, **terms):
        monkeypatch.setattr(Supervisor, "_worker_command", lambda _: [sys.executable, "-c", program])
        Supervisor(play.study, replace(attempt, reservation=replace(attempt.reservation, **terms))).run()
        return next(found for found in play.study.attempts if found.folder == attempt.folder)

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("program", "status", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "interrupted", "SIGKILL"),
        ("import os; print('last words', flush=True); os.kill(os.getpid(), 11)", "failed", "Segmentation fault"),
        ("print('last words'); raise SystemExit(3)", "failed", "status 3"),
    ],
)
def test_a_worker_that_leaves_no_account_still_gets_its_row(rehearse, supervise, program, status, cause):
    play = rehearse()
    play.pass_checks()
    supervise(play, *play.launch(*play.due()), program)
    (run,) = play.study.runs
    assert run.result.status == status and cause in run.result.cause and run.result.device_seconds > 0
    assert status in (run.folder / "result.json").read_text()
    assert status != "failed" or "last words" in run.result.traceback


def test_the_watchdog_ends_a_hung_job_and_all_that_it_started(rehearse, supervise):
    play = rehearse()
    program = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {HANG!r}]).pid); {HANG}"
    attempt = supervise(play, *play.launch("base"), program, limit=2.0)
    assert attempt.ending.status == "failed" and "watchdog" in attempt.ending.cause and attempt.device_seconds >= 2
    child = int(attempt.log.read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).wait(10) is None


def test_the_watchdog_ends_a_run_that_takes_no_step(rehearse, supervise):
    play = rehearse("budget.watchdog_seconds=0.5")
    play.EVALUATION = replace(play.EVALUATION, seconds=0.0)
    play.pass_checks()
    attempt = supervise(play, *play.launch(*play.due()), HANG)
    assert "finished no step" in attempt.ending.cause


@pytest.mark.parametrize(("others_spent", "status"), [(100.0, "completed"), (3700.0, "failed")])
def test_a_job_may_pass_its_reservation_only_while_the_budget_lasts(rehearse, supervise, others_spent, status):
    play = rehearse()
    other, attempt = play.launch("gate-kernel-fused", "base")
    play.end(other, others_spent)
    assert supervise(play, attempt, "import time; time.sleep(1)", reserved=0.1).ending.status == status


def test_an_older_plan_for_a_gpu_does_not_train_on_the_cpu(rehearse):
    play = rehearse()
    study = play.study
    play.launch("base")
    program = (
        "import dataclasses as d, pathlib, sys; from ablation.study.jobs import worker\n"
        "study = worker.Study(folder := pathlib.Path(sys.argv[1]), plan := worker.read_plan(folder), []).reread()\n"
        "config = d.replace(plan.config, runtime=d.replace(plan.config.runtime, device='auto'))\n"
        "plan = d.replace(plan, device='cuda', arms=(d.replace(plan.arms[0], config=config), *plan.arms[1:]))\n"
        "ending = worker.work(d.replace(study, plan=plan), study.attempts[0], 0.0)\n"
        "print(ending.needs_user, ending.cause)"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output([sys.executable, "-P", "-c", program, study.folder], env=hidden, text=True)
    assert said.startswith("True This job is to run on a GPU") and not play.study.base
