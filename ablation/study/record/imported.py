"""Runs that were trained elsewhere, as `ablate import-runs` read them. Their folder needs no other file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ablation.storage.files import read_json
from ablation.storage.schema import from_plain

IMPORTED = "imported.json"

Seed = int | str  # text names a run whose seed is not known


@dataclass(frozen=True, kw_only=True)
class ImportedRun:
    arm: str
    seed: Seed
    source: str
    steps: tuple[float, ...]  # rising; a lone 0 if its table had no steps, and none if it was never scored
    success: tuple[float, ...]

    @property
    def name(self) -> str:
        return f"{self.arm} (seed {self.seed})"


@dataclass(frozen=True, kw_only=True)
class Imported:
    runs: tuple[ImportedRun, ...]
    baseline: str
    metric: Literal["final", "curve"]
    margin: float
    axis: Literal["step", "share", ""]  # a study's own curves are laid out by the share of the allowance
    marks: tuple[float, ...]  # where every run is scored; none if each is taken at its own end
    pairing: Literal["auto", "shared", "none"]
    stopped: Literal["missing", "diverged"]  # what a run is that has no score at the last mark
    logged_as: tuple[str, ...]  # the columns that were taken for success
    doubted: tuple[str, ...]  # those of them whose names speak of training or of a reward
    notes: tuple[str, ...]  # on how the files were read
    command: str = field(compare=False)


def is_imported(folder: Path) -> bool:
    return (folder / IMPORTED).is_file()


def read_import(folder: Path) -> Imported:
    return from_plain(Imported, read_json(folder / IMPORTED), str(folder / IMPORTED))
