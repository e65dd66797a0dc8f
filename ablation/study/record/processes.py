"""Processes, named so that a reused id or another machine's is never mistaken for one of ours."""

import os
import platform
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STARTED_AT = "ABLATION_ATTEMPT_STARTED_AT"  # tells a worker when the charging began
STARTED_AT_MONOTONIC = "ABLATION_ATTEMPT_STARTED_AT_MONOTONIC"  # the same, for a worker on its supervisor's node
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
MESSAGE_BYTES = 2**17  # the longest between a supervisor and the fork server

_BIRTH_SLACK = 2.0  # seconds
_START_FIELD = 19


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    born: float
    since_boot: float | None = None  # unlike `born`, it stays as it is when the clock is set

    @classmethod
    def current(cls) -> "Process":
        me = psutil.Process()
        return cls(platform.node(), me.pid, me.create_time(), _since_boot(me.pid))

    @property
    def is_here(self) -> bool:
        return self.host == platform.node()

    def is_alive(self) -> bool:
        """Only meaningful if it `is_here`."""
        try:
            found = psutil.Process(self.pid)
            if self.since_boot is None:
                is_same = abs(found.create_time() - self.born) < _BIRTH_SLACK
            else:
                is_same = _since_boot(self.pid) == self.since_boot
            return is_same and found.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, OSError):
            return False


def own_age() -> float:
    """Seconds since this process started."""
    if (born := _since_boot(os.getpid())) is not None:
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - born)
    return max(0.0, time.time() - psutil.Process().create_time())


def _since_boot(pid: int) -> float | None:
    """When a process started, on Linux. Elsewhere the system keeps the time of day, and never revises it."""
    if sys.platform != "linux":
        return None
    return int(stat_fields(pid)[_START_FIELD]) / os.sysconf("SC_CLK_TCK")


def stat_fields(pid: int) -> list[bytes]:
    """What Linux says of a process, after its name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def kill_descendants(pid: int | None = None) -> None:
    """Kill all that a process started, the ranks of a distributed run included. The default is this process."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def python_command(module: str, *arguments: object) -> list[str]:
    """`-P` keeps the working folder off the import path, where a `kernels` folder would hide a library."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]
