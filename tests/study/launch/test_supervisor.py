"""The real supervisor, over small programs that stand in for a worker's ways of dying."""

import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from ablation.study.launch.supervisor import Supervisor

pytestmark = pytest.mark.system

HANG = "import time; print(flush=True); time.sleep(600)"


@pytest.fixture
def supervise(as_a_supervisor, monkeypatch):

    def run(play, attempt, program, skip=0, **terms):
        """Its clock skips so many seconds once the program has printed a line."""

        def clock():
            return time.monotonic() + skip * (attempt.log.exists() and attempt.log.read_text().endswith("\n"))

        monkeypatch.setattr(Supervisor, "_worker_command", lambda _: [sys.executable, "-c", program])
        Supervisor(play.study, replace(attempt, reservation=replace(attempt.reservation, **terms)), clock).run()
        return next(found for found in play.study.attempts if found.folder == attempt.folder)

    return run


@pytest.mark.parametrize(
    ("program", "status", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "interrupted", "SIGKILL"),
        ("import os; print('last words', flush=True); os.kill(os.getpid(), 11)", "failed", "Segmentation fault"),
        ("print('last words'); raise SystemExit(3)", "failed", "status 3"),
        ("import os; print('last words', flush=True); os._exit(0)", "failed", "no result is stored"),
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


def test_the_watchdog_ends_a_hung_job_and_all_that_it_started(rehearse, supervise, wait_for):
    play = rehearse()
    program = "import subprocess; print((child := subprocess.Popen(['sleep', '600'])).pid); child.wait()"
    attempt = supervise(play, *play.launch("base"), program, skip=100, limit=100.0)
    assert attempt.ending.status == "failed" and "watchdog" in attempt.ending.cause and attempt.device_seconds >= 100
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(attempt.log.read_text()))
        wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE, 10)


def test_the_watchdog_ends_a_run_that_takes_no_step(rehearse, supervise):
    play = rehearse("budget.watchdog_seconds=100")
    play.pass_checks()
    attempt = supervise(play, *play.launch(*play.due()), HANG, skip=100)
    assert "finished no step for 100 s" in attempt.ending.cause


def test_a_job_that_ignores_a_stop_is_killed_after_ten_minutes(rehearse, supervise):
    play = rehearse()
    (attempt,) = play.launch("base")
    stop = f"pathlib.Path({str(attempt.stop_file)!r})"
    # The supervisor answers a signal by making that file.
    program = (
        f"import os, pathlib, time; os.kill(os.getppid(), 15)\nwhile not {stop}.exists(): pass\ntime.sleep(0.3)\n{HANG}"
    )
    attempt = supervise(play, attempt, program, skip=600, reserved=3000.0, limit=3000.0)
    assert (attempt.ending.status, attempt.ending.cause) == (
        "interrupted",
        "It did not stop when asked, and was killed.",
    )


@pytest.mark.parametrize(("others_spent", "status"), [(100.0, "completed"), (3700.0, "failed")])
def test_a_job_may_pass_its_reservation_only_while_the_budget_lasts(rehearse, supervise, others_spent, status):
    play = rehearse()
    other, attempt = play.launch("gate-kernel-fused", "base")
    play.end(other, others_spent)
    program = f"import time; time.sleep(1); open({str(play.study.folder / 'base.json')!r}, 'w')"
    assert supervise(play, attempt, program, reserved=0.1).ending.status == status
