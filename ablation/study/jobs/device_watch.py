"""Measures what a run really gets of its device. It starts before torch loads, since start-up is paid for too."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ablation.records import DeviceUse

if TYPE_CHECKING:
    import torch

_TICK_SECONDS = 0.25
_PROBE_EVERY_SECONDS = 10.0
_PROBE_SIDES = {"cpu": 384, "cuda": 4096}
_PROBE_REPEATS = 3
_NEIGHBOURS_EVERY_SECONDS = 30.0


class _Reading(NamedTuple):
    wall: float
    process: float  # processor time of all its threads
    running: float  # these two are the main thread's
    queued: float  # ready to run, while the processor was given to others


class DeviceWatch:
    """Time counts as lost only on evidence, so waiting for a slow verifier is the arm's own cost."""

    def __init__(self) -> None:
        self._schedule = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._lock = threading.Lock()
        self._latest = self._reported = self._read()
        self._lost, self._probed_at, self._was_stopped = 0.0, -_PROBE_EVERY_SECONDS, False
        self._gpu: str | None = None
        self._neighbours: int | None = None
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_was_stopped", True))
        threading.Thread(target=self._keep_ticking, daemon=True).start()

    def since_last(self, device: "torch.device") -> DeviceUse:
        self._tick()
        with self._lock:
            before, after, lost = self._reported, self._latest, self._lost
            self._reported, self._lost = after, 0.0
        speed = None
        if after.wall - self._probed_at >= _PROBE_EVERY_SECONDS:
            speed, self._probed_at = _probe_gflops(device), after.wall
        if device.type == "cuda" and self._gpu is None:
            self._gpu = _gpu_id(device)
            threading.Thread(target=self._keep_counting, daemon=True).start()
        return DeviceUse(after.wall - before.wall, after.process - before.process, lost, speed, self._neighbours)

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._tick()

    def _tick(self) -> None:
        with self._lock:
            before, after = self._latest, self._read()
            wall, queued = after.wall - before.wall, after.queued - before.queued
            idle = max(0.0, wall - (after.running - before.running) - queued)
            # A frozen container or machine sends no signal, and shows as a tick that comes far too late.
            late = wall - _TICK_SECONDS if wall > 2 * _TICK_SECONDS else 0.0
            self._lost += queued + (idle if self._was_stopped else min(idle, late))
            self._latest, self._was_stopped = after, False

    def _read(self) -> _Reading:
        wall, process = time.monotonic(), time.process_time()
        with suppress(OSError):
            running, queued, _ = (int(word) / 1e9 for word in self._schedule.read_text().split())
            return _Reading(wall, process, running, queued)
        return _Reading(wall, process, process, 0.0)  # only Linux keeps the account

    def _keep_counting(self) -> None:
        while True:
            self._neighbours = other_processes(str(self._gpu))
            time.sleep(_NEIGHBOURS_EVERY_SECONDS)


def other_processes(gpu: str) -> int | None:
    """In a container the listed ids are the host's, and one of them is taken to be this process."""
    query = ["nvidia-smi", f"--id={gpu}", "--query-compute-apps=pid", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
        me = psutil.Process()
        family = (me.parent() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None) or me  # with the other ranks
        own = {str(process.pid) for process in (me, *family.children(recursive=True))}
    except (OSError, subprocess.SubprocessError, psutil.Error):
        return None
    return max(0, len(listed) - max(1, len(own.intersection(listed))))


def _gpu_id(device: "torch.device") -> str:
    import torch

    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _probe_gflops(device: "torch.device") -> float:
    import torch

    from ablation.model.device import now

    side, seconds = _PROBE_SIDES[device.type], []
    # On a GPU, the rate in fp32 depends on a switch that one arm may have set.
    matrix = torch.ones(side, side, device=device, dtype=torch.float16 if device.type == "cuda" else torch.float32)
    for _ in range(_PROBE_REPEATS):
        start = now(device)
        torch.mm(matrix, matrix)
        seconds.append(now(device) - start)
    return 2 * side**3 / min(seconds) / 1e9
