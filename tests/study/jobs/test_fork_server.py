"""The real fork server and supervisor. Most tests swap the imports and the job for a few lines, to be quick."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from ablation.study.launch import forking, local
from ablation.study.launch.supervisor import Supervisor

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its jobs")]

SERVER = """
import json, os, pathlib, subprocess, sys, threading, time
from ablation.study.jobs import fork_server, worker

def work(study, attempt, launched):
    {job}
    return worker.Ending(status="completed")

fork_server.preloads, worker.work = lambda plan: [lambda: {preload}], work
fork_server.main(pathlib.Path(sys.argv[1]))
"""
HANG_WITH_A_CHILD = (
    "print(os.getpid(), subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)"
)


@pytest.fixture
def serve(monkeypatch):
    servers = []

    def start(play, job="pass", preload="None"):
        program = SERVER.format(job=job, preload=preload)
        monkeypatch.setattr(forking, "python_command", lambda _, *rest: [sys.executable, "-P", "-c", program, *rest])
        servers.append(forking.ForkServer(play.study))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def supervise(as_a_supervisor, monkeypatch):
    monkeypatch.setattr(Supervisor, "_worker_command", lambda _: [sys.executable, "-c", "print('fresh')"])

    def run(play, server, attempt, **terms):
        if (door := server.door(attempt)) is not None:
            monkeypatch.setenv(forking.DOOR, str(os.dup(door)))
        Supervisor(play.study, replace(attempt, reservation=replace(attempt.reservation, **terms))).run()
        return next(found for found in play.study.attempts if found.folder == attempt.folder)

    return run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("job", "status", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "interrupted", "SIGKILL"),
        ("print('last words'); os.kill(os.getpid(), 11)", "failed", "Segmentation fault"),
        ("print('last words'); sys.exit(3)", "failed", "status 3"),
        ("sys.exit('last words')", "failed", "status 1"),
        ("attempt.stop_file.touch(); time.sleep(600)", "interrupted", "asked to stop"),
    ],
)
def test_a_forked_workers_end_is_explained_like_a_fresh_ones(rehearse, serve, supervise, job, status, cause):
    play = rehearse()
    ending = supervise(play, serve(play, job), *play.launch("base")).ending
    assert ending.status == status and cause in ending.cause
    assert status != "failed" or "last words" in ending.traceback


def test_the_watchdog_ends_a_forked_worker_and_all_that_it_started(rehearse, serve, supervise, wait_for):
    play = rehearse()
    store = "(study.folder / 'base.json').touch()"
    server = serve(play, f"{store} if attempt.reservation.job == 'base' else exec({HANG_WITH_A_CHILD!r})")
    first, second = play.launch("base", "gate-kernel-fused")
    assert supervise(play, server, first).ending.status == "completed"
    attempt = supervise(play, server, second, limit=1.5)
    assert "watchdog" in attempt.ending.cause
    worker, child = map(int, attempt.log.read_text().split())
    wait_for(lambda: is_gone(worker) and is_gone(child), 10)


def test_a_forked_worker_ends_with_its_supervisor_and_the_server_with_its_driver(rehearse, serve, wait_for):
    play = rehearse()
    server, (attempt,) = serve(play, HANG_WITH_A_CHILD), play.launch("base")
    supervisor = local.spawn(play.study, attempt, server)
    worker, child = map(int, wait_for(lambda: (text := attempt.log.read_text()).endswith("\n") and text.split()))
    assert psutil.Process(worker).cmdline()[-3:] == ["ablation.study.jobs.worker", str(play.study.folder), "base.1"]
    parent = psutil.Process(worker).ppid()
    server.close()
    assert not any(map(is_gone, (parent, worker, child)))
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: all(map(is_gone, (parent, worker, child))), 10)


def test_each_worker_has_its_own_gpu_log_and_state(rehearse, serve, supervise, monkeypatch):
    play = rehearse()
    monkeypatch.setattr(
        "ablation.study.launch.supervisor.worker_environment", lambda _, gpus: os.environ | {"GPU": gpus[0]}
    )
    job = (
        "sys.path.append('mine'); print(os.environ['GPU'], sys.path.count('mine'), sys.modules['numpy'].random.rand())"
    )
    server = serve(play, job, preload="__import__('numpy.random')")
    attempts = enumerate(play.launch("base", "gate-kernel-fused"))
    first, second = (supervise(play, server, each, gpus=(str(gpu),)).log.read_text().split() for gpu, each in attempts)
    assert (first[:2], second[:2]) == (["0", "1"], ["1", "1"]) and first[2] != second[2]


def test_a_killed_server_costs_no_running_job_and_is_replaced(rehearse, serve, supervise):
    play = rehearse()
    play.pass_checks()
    result = "{'stage': 2, 'arm': 'baseline', 'seed': 0, 'status': 'completed'}"
    store = f"worker.write_json(study.job_folder(study.plan.jobs[attempt.reservation.job]) / 'result.json', {result})"
    job = f"print(os.getppid()); os.kill(os.getppid(), 9); time.sleep(0.5); attempt.reservation.number == 1 or {store}"
    server = serve(play, job)
    first, second = (supervise(play, server, *play.launch(*play.due())) for _ in range(2))
    assert (first.ending.status, second.ending.status) == ("interrupted", "completed")
    assert int(first.log.read_text()) != int(second.log.read_text())


def test_jobs_start_fresh_if_a_library_leaves_a_thread(rehearse, serve, supervise):
    play = rehearse()
    server = serve(play, preload="threading.Thread(target=time.sleep, args=(600,), daemon=True).start()")
    first, second = play.launch("base", "gate-kernel-fused")
    assert "started a thread as it loaded.\nfresh" in supervise(play, server, first).log.read_text()
    assert supervise(play, server, second).log.read_text() == "fresh\n"


@pytest.mark.parametrize("overrides", [("study.fork_server=false",), ("runtime.devices=2",)])
def test_no_server_starts_unless_it_is_wanted_and_every_run_can_use_it(rehearse, serve, overrides):
    play = rehearse(*overrides)
    assert serve(play).door(*play.launch("base")) is None


@pytest.mark.parametrize(("others_spent", "is_excused"), [(0.0, True), (3600.0, False)])
def test_the_servers_start_is_charged_and_spares_the_allowance(rehearse, serve, supervise, others_spent, is_excused):
    play = rehearse("seed=0,1", "budget.contingency=0.1")
    play.pass_checks()
    other, attempt = play.launch(*play.due())
    play.end(other, others_spent)
    server = serve(play, "print(time.monotonic() - launched)", preload="time.sleep(2)")
    attempt = supervise(play, server, attempt)
    counted = float(attempt.log.read_text())
    assert attempt.device_seconds > 2 and (attempt.device_seconds - counted > 2) == is_excused
    assert is_excused or counted > 2


def test_the_real_server_has_the_libraries_and_none_of_the_users_code(rehearse):
    own = str(Path(__file__).parents[1] / "own_options")
    play = rehearse("trainer=native,trl", "model.lora.rank=2", "sampling=uniform,scripted", config_dir=own)
    program = (
        "import pathlib, sys; from ablation.study.jobs import fork_server\n"
        "fork_server._serve = lambda door: print(fork_server.json.dumps(list(sys.modules)), flush=True)\n"
        "fork_server.main(pathlib.Path(sys.argv[1]))"
    )
    door, inside = forking._socket_pair()
    with door, inside:
        command = [sys.executable, "-P", "-c", program, play.study.folder]
        done = subprocess.run(command, stdin=inside, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr
    loaded = set(json.loads(done.stdout))
    assert {"peft", "ablation.training.native", "transformers.models.llama.modeling_llama"} <= loaded
    assert "scripted" not in loaded and "trl" in loaded
