"""The real supervisor, over small programs that stand in for a worker's ways of dying."""

import signal
import sys
from dataclasses import replace

import psutil
import pytest

from ablation.study.launch.supervisor import Supervisor
from ablation.study.record.processes import STOP_SIGNALS

pytestmark = pytest.mark.system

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
