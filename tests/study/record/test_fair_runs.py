"""Runs that are paused, killed or moved."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ablation.cli.terminal import Terminal
from ablation.errors import UsageError
from ablation.runner import conclude
from ablation.storage.files import read_lines
from ablation.study.jobs.device_watch import other_processes
from ablation.study.launch import local
from ablation.study.launch.schedule import BUDGET_SPENT, close
from ablation.study.record.ledger import Ending
from ablation.study.record.processes import Process
from ablation.study.store import Sweep, read_study

WATCHED = """
import sys, time, types
from ablation.study.jobs import device_watch
device_watch._probe_gflops = lambda device: 1.0
watch, cpu = device_watch.DeviceWatch(), types.SimpleNamespace(type="cpu")
for _ in range(2):
    print(flush=True)
    sys.stdin.readline()
    time.sleep(0.3)
    print(watch.since_last(cpu).lost_seconds, flush=True)
"""


@pytest.mark.system
def test_a_pause_is_lost_time_and_sleeping_is_not():
    with subprocess.Popen([sys.executable, "-c", WATCHED], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        lost = []
        for signals in (0, 0), (signal.SIGSTOP, signal.SIGCONT):
            worker.stdout.readline()
            for number, seconds in zip(signals, (1.5, 0), strict=True):
                os.kill(worker.pid, number)
                time.sleep(seconds)
            os.write(worker.stdin.fileno(), b"\n")
            lost.append(float(worker.stdout.readline()))
    assert lost[0] < 1 < lost[1]


@pytest.mark.parametrize(
    ("listed", "others"), [("{me}", 0), ("{me} 4000001", 1), ("4000001", 0), ("4000001 4000002", 1)]
)
def test_other_processes_on_a_gpu_are_counted_in_a_container_too(tmp_path, monkeypatch, listed, others):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {listed.format(me=os.getpid())}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert other_processes("GPU-0") == others


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux revises a process's birth")
def test_a_step_of_the_clock_kills_nobody(monkeypatch):
    me, boot = Process.current(), psutil.boot_time()
    monkeypatch.setattr("psutil._pslinux.boot_time", lambda: boot + 3)
    assert psutil.Process().create_time() == pytest.approx(me.born + 3, abs=1)
    assert me.is_alive()
    assert not Process(me.host, me.pid, me.born, me.since_boot - 1).is_alive()


def test_a_renamed_folder_stops_the_driver_with_a_message(rehearse, monkeypatch):
    play = rehearse()
    study, (attempt,) = play.study, play.launch("base")
    monkeypatch.setattr(local, "_capacity", lambda _: 1)
    next(pictures := local.drive(study))
    study.folder.rename(study.folder.with_name("renamed"))
    with pytest.raises(UsageError, match="renamed, moved or deleted"):
        next(pictures)
    close(study, attempt, Ending(status="interrupted"))
    assert not study.folder.exists()


def test_what_a_kill_left_of_a_checkpoint_is_removed(rehearse):
    play = rehearse()
    play.pass_checks()
    (attempt,) = play.launch(*play.due())
    folder = play.study.runs[0].folder
    program = (
        "import os, pathlib, sys; from ablation.storage.files import replacing_from_folder\n"
        "with replacing_from_folder(pathlib.Path(sys.argv[1])) as scratch:\n"
        "    scratch.with_name('.the-writers-own').write_text('half'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, folder / "checkpoint.safetensors"])
    assert list(folder.rglob(".the-writers-own"))
    close(play.study, attempt, Ending(status="interrupted"))
    assert [path.name for path in folder.iterdir()] == ["result.json"]


def test_a_retry_that_the_budget_cannot_pay_is_not_suggested(rehearse, capsys):
    play = rehearse()
    play.pass_checks()
    play.end(*play.launch(*play.due()), 1.0, "failed", cause=BUDGET_SPENT)
    assert conclude(Sweep.of(play.study), Terminal()) == 1
    assert "Go on with" not in capsys.readouterr().out


def workers_of(driver, name):
    with suppress(psutil.Error):
        for child in psutil.Process(driver.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "ablation.study.jobs.worker" in child.cmdline() and name in child.cmdline()[-1]:
                    yield child


@pytest.mark.long
def test_of_two_like_arms_the_one_paused_half_the_time_is_not_called_worse(ablate, tmp_path):
    # A key that differs and that planning cannot see through, so that only the pauses can withhold the verdict.
    arms = ("optimizer.lr=1e-3,1.001e-3", "seed=0,1,2", "budget.hours=1", "budget.run_hours=0.009", "study.workers=2")
    tiny = [word for word in ablate.tiny if not word.startswith("optimizer.lr")]
    driver = ablate.start("-m", *arms, f"hydra.sweep.dir={tmp_path / 'study'}", *tiny)
    while driver.poll() is None:
        paused = list(workers_of(driver, "0.001001"))
        for action in psutil.Process.suspend, psutil.Process.resume:
            for worker in paused:
                with suppress(psutil.Error):
                    action(worker)
            time.sleep(0.1)
    assert driver.returncode == 0, driver.output()
    study = read_study(tmp_path / "study")
    print({run.job.name: (run.result.steps, run.result.lost_share, run.result.cpu_share) for run in study.runs})
    assert all(not run.matched for run in study.runs if "0.001001" in run.job.name)
    (found,) = json.loads((study.folder / "verdict.json").read_text())["comparisons"]
    assert found["verdict"] not in ("better", "worse") and "did not get its device" in found["sentence"]
    assert found["unfair_seeds"] == [0, 1, 2]


def held_verifier(ablate):
    return [word.replace("verifier=random", "verifier=held") for word in (*ablate.tiny, "task.allow_cheats=true")]


@pytest.mark.long
def test_a_kill_in_the_final_evaluation_loses_no_step(ablate, held, tmp_path):
    settings = ("budget.steps=5", "budget.hours=0.1", "study.metric=curve", *held_verifier(ablate))
    ablate.run(f"hydra.run.dir={tmp_path / 'whole'}", *settings, "verifier._target_=scripted.accepts_half")
    driver = ablate.start(f"hydra.run.dir={(folder := tmp_path / 'killed')}", *settings)
    held(folder, "run.1").kill()
    steps = read_lines(folder / "steps.jsonl")
    assert driver.wait(300) == 0, driver.output()
    whole, killed = (read_study(path).runs[0] for path in (tmp_path / "whole", folder))
    assert len(killed.attempts) == 2 and read_lines(folder / "steps.jsonl") == steps and len(steps) == 5
    assert killed.evaluation.items == whole.evaluation.items and killed.curve.scores() == whole.curve.scores()
    assert len({(run.folder / "model" / "model.safetensors").read_bytes() for run in (whole, killed)}) == 1


@pytest.mark.long
def test_trained_weights_are_evaluated_even_when_the_allowance_took_the_whole_budget(ablate, held, tmp_path):
    settings = (
        "budget.hours=0.012",
        "budget.contingency=0",
        *held_verifier(ablate),
        "eval.items=512",
        "eval.samples=16",
    )
    driver = ablate.start(f"hydra.run.dir={(folder := tmp_path / 'run')}", *settings)
    held(folder, "run.1").kill()
    steps = len(read_lines(folder / "steps.jsonl"))
    assert driver.wait(300) == 0, driver.output()
    study = read_study(folder)
    (run,) = study.runs
    assert (len(run.attempts), run.result.steps, run.result.allowance) == (2, steps, study.settlement.allowance)


@pytest.mark.long
def test_a_real_run_stops_when_its_folder_is_renamed_and_resumes_there(ablate, wait_for, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    driver = ablate.start(
        f"hydra.run.dir={old}", "budget.steps=20", "budget.hours=0.1", "sampling.pause=0.2", *ablate.tiny
    )
    wait_for(lambda: read_lines(old / "steps.jsonl"))
    processes = psutil.Process(driver.pid).children(recursive=True)
    old.rename(new)
    assert driver.wait(60) == 2 and "ablate resume" in driver.output()
    assert psutil.wait_procs(processes, 60)[1] == [] and not old.exists()
    assert "20 steps" in ablate.run("resume", new)
