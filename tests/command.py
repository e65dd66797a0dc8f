"""Fixtures that run the real `ablate` command, and wait for what it does."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

OWN_OPTIONS = str(Path(__file__).parent / "study" / "own_options")


class Ablate:
    """The real command, in a process of its own."""

    def __init__(self, model, folder):
        # Random rewards give a random model something to learn from.
        self.tiny = [f"model.name={model}", "eval.items=8", "verifier=random", "sampling=scripted"]
        self.tiny += ["optimizer.lr=1e-3", "runtime.threads=1", "--config-dir", OWN_OPTIONS]
        self.folder, self.started = folder, []
        self.under = []  # a command that puts it on a cluster's login node

    def start(self, *arguments):
        log = self.folder / f"command{len(self.started)}.log"
        with log.open("w") as output:
            command = [*self.under, *(["env", f"--chdir={self.folder}"] if self.under else [])]
            command += [sys.executable, "-P", "-m", "ablation.cli.main", *map(str, arguments)]
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=self.folder)
        process.output = log.read_text
        self.started.append(process)
        return process

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        assert process.wait(1200) == status, process.output()
        assert "Traceback" not in process.output()
        return process.output()

    def close(self):
        for process in self.started:
            process.send_signal(signal.SIGINT)
            process.wait(60)


@pytest.fixture
def ablate(tiny_model, tmp_path):
    command = Ablate(tiny_model, tmp_path)
    yield command
    command.close()


@pytest.fixture
def wait_for():
    def wait(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, "It never happened."
            time.sleep(0.05)
        return found

    return wait


@pytest.fixture
def held(wait_for):
    """Waits until a scripted option holds the worker of an attempt, and returns that process."""

    def wait(folder, attempt):
        sign = folder / "ledger" / attempt / "held"
        return psutil.Process(int(wait_for(lambda: sign.exists() and sign.read_text())))

    return wait
