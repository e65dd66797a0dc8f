"""Real studies, broken from outside."""

import csv
import json
import os
import random
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from ablation.storage.files import read_lines
from ablation.study.store import read_study

pytestmark = pytest.mark.long

KILLS = 30


class Onlooker(threading.Thread):
    """Times the supervisors that the test's own commands start, knowing nothing of the ledger."""

    def __init__(self, drivers):
        super().__init__(daemon=True)
        self.drivers, self.first_seen, self.last_seen, self.done = drivers, {}, {}, threading.Event()

    def run(self):
        while not self.done.wait(0.03):
            for driver in [driver for driver in self.drivers if driver.returncode is None]:
                with suppress(psutil.Error):
                    for child in psutil.Process(driver.pid).children():
                        if "ablation.study.launch.supervisor" in child.cmdline():
                            self.first_seen.setdefault(child, time.monotonic())
            for process in self.alive():
                self.last_seen[process] = time.monotonic()

    def alive(self):
        found = []
        for process in list(self.first_seen):
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def seconds(self):
        return sum(last - self.first_seen[process] for process, last in self.last_seen.items())


def assert_complete_report(folder):
    study, verdict = read_study(folder), json.loads((folder / "verdict.json").read_text())
    with (folder / "runs.csv").open(encoding="utf-8-sig") as file:
        assert [row["status"] for row in csv.DictReader(file)] == [run.result.status for run in study.runs]
    assert not study.open_attempts
    with (folder / "tables/attempts.csv").open(encoding="utf-8-sig") as file:
        listed = list(csv.DictReader(file))
    assert len(listed) == len(study.attempts) == len(list((folder / "ledger").glob("[!.]*")))
    assert verdict["spent_hours"] == pytest.approx(study.spent_hours)
    assert study.spent_hours <= 1.02 * verdict["budget_hours"]
    assert sum(study.spending.values()) == pytest.approx(3600 * study.spent_hours)
    return study


def tear_last_line(folder, rng):
    for pattern in ("ledger/*/charges.jsonl", "runs/*/steps.jsonl"):
        if paths := sorted(folder.glob(pattern)):
            with rng.choice(paths).open("a") as file:
                file.write('{"step": 9, "device_sec')


def test_a_study_survives_thirty_kills_a_nan_and_running_out_of_memory(ablate, wait_for, tmp_path):
    rng, kills, studies = random.Random(0), 0, 0
    while kills < KILLS:
        studies += 1
        folder, mended = tmp_path / f"study{studies}", tmp_path / f"mended{studies}"
        settings = ("study=faulty", "seed=0,1", "budget.hours=0.17", "budget.contingency=0.3", "sampling.pause=0.2")
        faults = ("runtime.checkpoint_seconds=1", f"sampling.mended={mended}", f"hydra.sweep.dir={folder}")
        onlooker = Onlooker(ablate.started)
        onlooker.start()
        driver = ablate.start("-m", *settings, *faults, *ablate.tiny)
        wait_for((folder / "plan.json").exists)
        while kills < KILLS and any(run.result.status == "interrupted" for run in read_study(folder).runs):
            time.sleep(rng.uniform(0.5, 11))
            if driver.poll() is not None:
                driver = ablate.start("resume", folder)
                continue
            supervisors = onlooker.alive()
            with suppress(psutil.Error):
                workers = [worker for supervisor in supervisors for worker in supervisor.children()]
                victim = rng.choice(rng.choice([supervisors, workers, []]) or [driver])
                victim.kill()
                kills += 1
                tear_last_line(folder, rng)
                if victim is driver:
                    driver.wait()
                    driver = ablate.start("resume", folder)
        driver.wait(1200)
        ablate.run("resume", folder, status=1)

        study = assert_complete_report(folder)
        for run in study.runs:
            if run.result.arm == "runs_out":
                assert run.result.status == "failed" and "Out of memory" in run.result.cause, run.result
            elif run.result.arm == "diverges":
                assert run.result.diverged and set(run.scores("sampled")) == {0}, run.result
            else:
                assert run.result.status == "completed", run.result
                assert [step.step for step in run.steps] == list(range(1, run.result.steps + 1))

        mended.touch()
        ablate.run("resume", folder, "--retry-failed")
        onlooker.done.set()
        onlooker.join()
        retried = assert_complete_report(folder)
        assert len(retried.attempts) == len(study.attempts) + 2
        charged, hours = 3600 * retried.spent_hours, retried.plan.config.budget.hours
        print(
            f"{kills} kills, {len(retried.attempts)} attempts: charged {charged:.1f} s of {3600 * hours:.0f} s, "
            f"and {onlooker.seconds():.1f} s seen from outside"
        )
        assert charged == pytest.approx(onlooker.seconds(), rel=0.02)


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        pytest.skip("Mounting a small file system needs root.")
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_study_stops_on_a_full_disk_and_resumes_once_there_is_room(ablate, wait_for, small_disk):
    folder = small_disk / "study"
    settings = ("budget.steps=12", "sampling.pause=0.3", "runtime.checkpoint_seconds=0", f"hydra.sweep.dir={folder}")
    driver = ablate.start("-m", *settings, *ablate.tiny)
    wait_for(lambda: len(read_lines(folder / "runs/stage2-baseline-seed0/steps.jsonl")) >= 3)
    while driver.poll() is None:  # a checkpoint that fails frees its space again
        with suppress(OSError), (small_disk / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        time.sleep(0.02)
    assert driver.returncode == 1
    assert "No space left" in driver.output() and "Traceback" not in driver.output()

    (small_disk / "filler").unlink()
    ablate.run("resume", folder)
    (run,) = assert_complete_report(folder).runs
    assert [step.step for step in run.steps] == list(range(1, 13))
    assert run.attempts[-1].reservation.kept


def test_a_study_runs_through_another_of_hydras_launchers(ablate, tmp_path):
    ablate.run("-m", "hydra/launcher=submitit_local", "budget.steps=2", "hydra.sweep.dir=study", *ablate.tiny)
    (run,) = assert_complete_report(tmp_path / "study").runs
    assert run.result.steps == 2 and (tmp_path / "study" / ".submitit").is_dir()


def test_a_run_on_two_devices_is_charged_for_both_and_outlives_a_killed_rank(ablate, wait_for, tmp_path):
    folder = tmp_path / "run"
    driver = ablate.start(
        "runtime.devices=2",
        "runtime.device=cpu",
        "budget.steps=8",
        "sampling.pause=0.3",
        "runtime.checkpoint_seconds=0",
        "hydra.run.dir=run",
        *ablate.tiny,
    )
    wait_for((folder / "checkpoint.safetensors").exists)
    started = psutil.Process(driver.pid).children(recursive=True)
    next(rank for rank in started if rank.environ().get("RANK") == "1").kill()
    assert driver.wait(300) == 0, driver.output()
    (run,) = read_study(folder).runs
    assert [attempt.ending.status for attempt in run.attempts] == ["interrupted", "completed"]
    assert [step.step for step in run.steps] == list(range(1, 9))
    last = run.attempts[-1]
    assert last.device_seconds == pytest.approx(2 * (last.last_charge.at - last.reservation.at), rel=0.1)


def test_a_sharded_study_is_gated_timed_and_evaluated_on_all_ranks_and_resumes(ablate, wait_for, tmp_path):
    folder, sharded = tmp_path / "study", ("runtime.sharding=fsdp", "runtime.devices=2", "runtime.device=cpu")
    small = "gate.run_sizes=false", "gate.precisions=[fp32]", "study.timing_repeats=2", "decoding.max_tokens=4"
    watched = "study.metric=curve", "eval.dev_points=2", "eval.dev_items=3", "runtime.save_model=true"
    settings = *sharded, *small, *watched, "budget.steps=8", "sampling.pause=0.2", "objective.beta=0.1"
    driver = ablate.start("-m", "kernel=reference,fused", *settings, "hydra.sweep.dir=study", *ablate.tiny)
    wait_for(lambda: any(map(read_lines, folder.glob("runs/*/steps.jsonl"))), 900)
    driver.send_signal(signal.SIGINT)
    assert driver.wait(120) == 130 and any(folder.glob("runs/*/checkpoint.shards/*/*.safetensors"))
    ablate.run("resume", folder)

    study = assert_complete_report(folder)
    assert "sharding=fsdp" in study.gates and all(gate.passed and gate.notes for gate in study.gates.values())
    held = {attempt.reservation.job for attempt in study.attempts if attempt.reservation.devices == 1}
    assert held == {f"gate-{name}" for name in ("kernel-reference", "kernel-fused", "update-packed", "rollout-forked")}
    assert all(len(timing.step_seconds) == 2 for timing in study.timings.values()) and study.head_timings
    assert not any(folder.glob("runs/*/checkpoint*"))
    for run in study.runs:
        assert [step.step for step in run.steps if step.dev_success is not None] == [4, 8]
        assert [point.step for point in run.curve.points] == [2, 4, 6, 8]
        assert [item.id for item in run.evaluation.items] == [item.id for item in study.base.evaluation.items]
        assert (run.folder / "model" / "model.safetensors.index.json").is_file()
