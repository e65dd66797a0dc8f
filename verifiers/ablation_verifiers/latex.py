"""Hands LaTeX to worker processes, from any thread, and never waits for ever."""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ablation_verifiers.verdict import Outcome, Verdict

_MAX_WORKERS = min(4, os.cpu_count() or 1)
_START_SECONDS = 120.0  # importing sympy from a cold network disk is slow
_WALL_PER_CPU_SECOND = 2.25
_GRACE_SECONDS = 5.0


class _Worker:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._ready = False
        # Its own session keeps Ctrl-C from it. It ends with its input, so it cannot outlive this process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("latex_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"},
        )

    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, reference: str, answer: str | None, seconds: float) -> Verdict:
        if not self._ready:
            self._ready = bool(self._reply(_START_SECONDS))
        assert self._process.stdin
        wall_seconds = seconds * _WALL_PER_CPU_SECOND
        self._process.stdin.write(json.dumps([reference, answer, seconds, wall_seconds]).encode() + b"\n")
        outcome, detail = self._reply(wall_seconds + _GRACE_SECONDS)
        return Verdict(Outcome(outcome), detail)

    def kill(self) -> None:
        if self._owner == os.getpid():
            with suppress(ProcessLookupError, PermissionError), self._process:
                if self._process.returncode is None:
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _reply(self, seconds: float) -> list[str]:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            line = self._process.stdout.readline() if selector.select(seconds) else b""
        if not line:
            raise OSError("it ended or stopped answering; is math-verify installed?")
        return json.loads(line)


_idle: list[_Worker] = []
_slots = threading.Semaphore(_MAX_WORKERS)


def compare_latex(reference: str, answer: str | None, seconds: float) -> Verdict:
    """With no `answer`, right if the reference can be read. An unreadable one is an error without a detail."""
    with _slots:
        worker = _take_worker()
        verdict = None
        try:
            verdict = worker.ask(reference, answer, seconds)
        except (OSError, ValueError) as error:
            return Verdict(Outcome.ERROR, f"the LaTeX process failed: {error}")
        finally:
            # After a failure or Ctrl-C a reply may still be on its way, and would answer the next question.
            if verdict is None:
                worker.kill()
            else:
                _idle.append(worker)
        return verdict


def _take_worker() -> _Worker:
    with suppress(IndexError):
        while not (worker := _idle.pop()).usable():
            worker.kill()
        return worker
    return _Worker()


@atexit.register
def stop_workers() -> None:
    """End the idle workers. Later calls start new ones."""
    with suppress(IndexError):
        while True:
            _idle.pop().kill()
