"""Fills the splits of a generated family, evenly over its levels of difficulty."""

import zlib
from collections.abc import Callable, Sequence
from itertools import cycle
from random import Random
from typing import Any

from ablation.errors import UsageError, require
from ablation.stats.seeds import stream_seed
from ablation.tasks.items import SPLIT_NAMES, Item, TaskData

Level = Callable[[Random], Item | None]  # draws one problem, or None to be asked again

_TRIES = 2000
_MAX_SIZE = 1_000_000


def split_of(key: str) -> str:
    """A key's split depends on the key alone, so no seed, size or mix of levels can move a problem across."""
    return {0: "held_out", 1: "dev"}.get(zlib.crc32(key.encode()) % 10, "train")


def generate(levels: Sequence[Level], sizes: dict[str, int]) -> TaskData:
    """`sizes[split]` different problems. Any stretch of a split as long as `levels` holds each level once."""
    require(
        isinstance(sizes, dict) and set(sizes) == set(SPLIT_NAMES),
        "task.sizes must have the keys train, dev and held_out, as in task.sizes.train=1000.",
    )
    for split, size in sizes.items():
        require(
            type(size) is int and 2 <= size <= _MAX_SIZE,
            f"task.sizes.{split} must be a whole number from 2 to {_MAX_SIZE:,}, not {size!r}.",
        )
    return TaskData({split: _fill(split, size, levels) for split, size in sizes.items()}, is_mixed=True)


def whole_numbers(key: str, values: object, low: int, high: int) -> list[int]:
    """The levels that `task.KEY` names: one number or a list."""
    listed: list[Any] = list(values) if isinstance(values, list | tuple) else [values]
    require(
        listed and all(type(value) is int and low <= value <= high for value in listed),
        f"task.{key} must be a whole number from {low} to {high}, or a list of them, not {values!r}.",
    )
    return listed


def with_digits(digits: int) -> range:
    return range(10 ** (digits - 1) if digits > 1 else 0, 10**digits)


def _fill(split: str, size: int, levels: Sequence[Level]) -> list[Item]:
    random = Random(stream_seed("task", split))
    found: dict[object, Item] = {}
    for level in cycle(random.sample(levels, len(levels))):
        if len(found) == size:
            break
        for _ in range(_TRIES):
            item = level(random)
            if item and split_of(item.key) == split and item.prompt not in found:
                found[item.prompt] = item
                break
        else:
            raise UsageError(
                f"This task has too few different problems for task.sizes.{split}={size}: one level ran out after "
                f"{len(found)} in all. Lower that size, or use longer numbers or more of them."
            )
    return list(found.values())
