"""Processes, named so that a reused id or another machine's is never mistaken for one of ours."""

import platform
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

STARTED_AT = "ABLATION_ATTEMPT_STARTED_AT"  # tells a worker when the charging began
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_BIRTH_SLACK = 2.0  # seconds; the boot time that births count from moves when the clock is set


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    born: float

    @classmethod
    def current(cls) -> "Process":
        me = psutil.Process()
        return cls(platform.node(), me.pid, me.create_time())

    @property
    def is_here(self) -> bool:
        return self.host == platform.node()

    def is_alive(self) -> bool:
        """Only meaningful if it `is_here`."""
        try:
            found = psutil.Process(self.pid)
            return abs(found.create_time() - self.born) < _BIRTH_SLACK and found.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def own_age() -> float:
    """Seconds since this process started."""
    born = psutil.Process().create_time()
    if sys.platform == "linux":  # its boot time is rounded to a second, so count from the boot
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - (born - psutil.boot_time()))
    return max(0.0, time.time() - born)


def kill_descendants() -> None:
    """Kill all that this process started, the ranks of a distributed run included."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def python_command(module: str, *arguments: object) -> list[str]:
    """`-P` keeps the working folder off the import path, where a `kernels` folder would hide a library."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]
