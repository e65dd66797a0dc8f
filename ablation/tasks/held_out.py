"""The only way to the held-out split and the suites. An import rule keeps it to `ablation.study.evaluate`."""

from pathlib import Path

from ablation.records import Problem
from ablation.tasks.items import SUITE
from ablation.tasks.store import _read_split


def read_held_out(data: Path) -> list[Problem]:
    return _read_split(data, "held_out")


def read_suite(data: Path, name: str) -> list[Problem]:
    return _read_split(data, SUITE + name)
