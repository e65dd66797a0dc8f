"""Turns a task into checked splits, and freezes them."""

from dataclasses import dataclass
from pathlib import Path

from ablation.config import RunConfig
from ablation.records import Problem
from ablation.tasks.items import SPLITS
from ablation.tasks.store import problem_id, write_split
from ablation.tasks.templates import Template


@dataclass(frozen=True)
class Splits:
    train: list[Problem]
    dev: list[Problem]
    held_out: list[Problem]
    warnings: list[str]
    sources: dict[str, str]  # the SHA-256 of each file read


def prepare_splits(config: RunConfig) -> Splits:
    data = config.task.build()
    template = Template(config.task, config.task.examples, bool(config.task.chat))
    train, dev, held_out = (
        [
            Problem(problem_id(split, index), template.apply(item.prompt), item.answer, item.difficulty, item.source)
            for index, item in enumerate(data.splits[split])
        ]
        for split in SPLITS
    )
    return Splits(train, dev, held_out, data.warnings, data.sources)


def write_splits(splits: Splits, folder: Path) -> dict[str, str]:
    """Freeze the splits in `folder`, and return the hash of each."""
    return {split: write_split(folder, split, getattr(splits, split)) for split in SPLITS}
