"""The budget's ledger: a folder for each attempt at a job, which readers sum.

It takes no locks: an attempt is claimed by creating its folder, and only its own supervisor appends to its charges.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ablation.storage.files import append_line, claim, is_cut_short, write_json
from ablation.storage.schema import from_plain
from ablation.study.record.processes import Process
from ablation.study.record.results import read_whole

LEDGER = "ledger"
_RESERVED, _CHARGES, _ENDED, _QUEUED = "reserved.json", "charges.jsonl", "ended.json", "queued.json"
_TAIL_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """Written before the launch. Times are device-seconds."""

    job: str
    number: int  # 1 for the first attempt
    devices: int
    gpus: tuple[str, ...] = ()  # which of this machine's; Slurm assigns its own
    reserved: float
    limit: float  # the watchdog ends the attempt here, or past `reserved` once the budget is gone
    allowance: float = 0.0  # of a run, over all its attempts
    kept: float = 0.0  # the part of it that the checkpoint already holds
    launcher: Process
    at: float


@dataclass(frozen=True, kw_only=True)
class Charge:
    """A sign of life, with the attempt's total so far."""

    at: float
    device_seconds: float
    process: Process


@dataclass(frozen=True, kw_only=True)
class Ending:
    status: Literal["completed", "failed", "interrupted"]
    cause: str | None = None
    traceback: str | None = None
    progressed: bool = False  # it left a newer checkpoint, so starting again repeats little
    needs_user: bool = False  # starting again is pointless until someone acts: bad input, or a full disk
    device_seconds: float = 0.0  # the attempt's total, which stands if its charges are cut short


@dataclass(frozen=True)
class _Queued:
    slurm_job: str


@dataclass(frozen=True)
class Attempt:
    folder: Path
    reservation: Reservation
    last_charge: Charge | None = None  # None until it starts: queue time is free
    ending: Ending | None = None  # None while it is queued or running, or if nobody saw it die
    slurm_job: str | None = None

    @property
    def device_seconds(self) -> float:
        return max((each.device_seconds for each in (self.last_charge, self.ending) if each), default=0.0)

    @property
    def committed(self) -> float:
        """What it has cost, or may still cost."""
        return self.device_seconds if self.ending else max(self.device_seconds, self.reservation.reserved)

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def stop_file(self) -> Path:
        """Its existence asks the worker, on whichever nodes it runs, for a checkpoint and an exit."""
        return self.folder / "stop"

    @property
    def worker_ending(self) -> Path:
        return self.folder / "worker.json"

    def charge(self, charge: Charge) -> None:
        append_line(self.folder / _CHARGES, charge)

    def note_queued(self, slurm_job: str) -> None:
        write_json(self.folder / _QUEUED, _Queued(slurm_job))

    def has_ended(self) -> bool:
        return (self.folder / _ENDED).exists()

    def end(self, ending: Ending) -> None:
        if not self.has_ended():
            charge = _last_charge(self.folder / _CHARGES)
            write_json(self.folder / _ENDED, replace(ending, device_seconds=charge.device_seconds if charge else 0.0))


def reserve(study: Path, reservation: Reservation) -> Attempt | None:
    """Claim an attempt. Returns None if another process was first."""
    folder = study / LEDGER / f"{reservation.job}.{reservation.number}"
    return Attempt(folder, reservation) if claim({folder / _RESERVED: reservation}) else None


def read_attempt(folder: Path) -> Attempt | None:
    if not (folder / _RESERVED).is_file():
        return None
    reservation = read_whole(Reservation, folder / _RESERVED) or _lost_reservation(folder)
    # The ending first: an attempt that has one has made its last charge.
    ending, queued = read_whole(Ending, folder / _ENDED), read_whole(_Queued, folder / _QUEUED)
    if not ending and is_cut_short(folder / _ENDED):
        ending = Ending(status="failed", cause=f"Its {_ENDED} is damaged, so how it ended is not known.")
    return Attempt(folder, reservation, _last_charge(folder / _CHARGES), ending, queued.slurm_job if queued else None)


def read_attempts(study: Path, job: str | None = None) -> list[Attempt]:
    """Every attempt, each job's in order."""
    folders = (study / LEDGER).glob("[!.]*")
    found = (read_attempt(folder) for folder in folders if job in (None, folder.name.rpartition(".")[0]))
    return sorted(filter(None, found), key=lambda attempt: (attempt.reservation.number, attempt.reservation.at))


def _lost_reservation(folder: Path) -> Reservation:
    """It holds no budget, and keeps the attempt's charges in the sum."""
    job, _, number = folder.name.rpartition(".")
    return Reservation(job=job, number=int(number), devices=1, reserved=0, limit=0, launcher=Process("", 0, 0), at=0)


def _last_charge(path: Path) -> Charge | None:
    """The last whole line. Only the file's end is read, since a long run's has many thousands."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        for start in (max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES), 0):
            file.seek(start)
            for line in reversed(file.read().splitlines()):
                with suppress(ValueError):
                    return from_plain(Charge, json.loads(line))
    return None
