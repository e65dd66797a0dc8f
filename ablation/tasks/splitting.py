"""Makes the splits that a task lacks, and checks that no problem is in two of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from ablation.config import TaskConfig
from ablation.errors import require
from ablation.stats.seeds import stream_seed
from ablation.tasks.items import Item, TaskData, fold, listing

_DIGITS_APART = re.compile(r"\d \d")


def normalise(text: str) -> str:
    """`text` without case, spacing and Unicode form. A space between digits stays: 1 1/2 is not 11/2."""
    spaced = " ".join(fold(text).split())
    if _DIGITS_APART.search(spaced):
        spaced = re.sub(r"(?<=\d) (?=\d)", "\n", spaced)
    return spaced.replace(" ", "")


def complete_splits(data: TaskData, task: TaskConfig) -> None:
    """Take each missing split out of train. Only prompts, keys and `task.split_seed` decide what goes where."""
    if "dev" in data.splits and "held_out" in data.splits:
        return
    train = data.splits["train"]
    families = _families(train)
    order = iter(sorted(families, key=lambda name: stream_seed(task.split_seed, name)))
    rows = {"held_out": task.held_out_size, "dev": task.dev_size}
    # A size that the user gives counts rows. The usual one counts problems, however many variants each has.
    usual = {"held_out": max(2, min(1000, len(families) // 5)), "dev": max(1, min(256, len(families) // 10))}
    wanted = {split: rows[split] or usual[split] for split in rows}
    for split in [split for split in wanted if split not in data.splits]:
        taken = data.splits[split] = []
        if split == "dev" and not rows[split] and len(families) == 1:
            continue  # training on one problem is an experiment of its own, and most runs never read dev
        for count, name in enumerate(order, 1):
            taken += families.pop(name)
            if (len(taken) if rows[split] else count) >= wanted[split]:
                break
        require(
            families,
            f"{len(train):,} problem(s) are too few to set {wanted[split]:,} aside for the {split} split and train on "
            f"the rest. Add different problems, lower task.{split}_size, or give task.{split}=PATH.",
        )
    data.splits["train"] = [item for family in families.values() for item in family]


def shuffle_evaluated(data: TaskData) -> None:
    """An evaluation takes the first so many items, and data is often sorted by subject or level."""
    for split in () if data.is_mixed else {"dev", "held_out"}.intersection(data.splits):
        data.splits[split].sort(key=lambda item: stream_seed(item.text))


def deal_variants(data: TaskData) -> None:
    """Every problem comes once before any comes twice."""
    for split in () if data.is_mixed else ("dev", "held_out"):
        rounds = zip_longest(*_families(data.splits[split]).values())
        data.splits[split] = [item for dealt in rounds for item in dealt if item]


def _families(items: Sequence[Item]) -> dict[str, list[Item]]:
    families = defaultdict(list)
    for item in items:
        families[f"key {item.key}" if item.key else normalise(item.text)].append(item)
    return families


def check_overlap(data: TaskData, task: TaskConfig) -> None:
    """Refuse a problem that is in two splits, or, with `task.drop_overlap`, keep it in the later one alone."""
    seen: dict[str, tuple[str, str]] = {}  # a text or a key, and the split and place where it first appears
    overlaps, repeats = [], []
    for split in "held_out", "dev", "train":
        kept = []
        for index, item in enumerate(data.splits[split], 1):
            here = split, item.source or f"problem {index}"
            first = seen.setdefault(normalise(item.text), here)
            if first[0] == split and first is not here and split != "train":
                repeats.append(f"{here[1]} repeats {first[1]}")
                continue
            if first[0] == split and item.key:
                first = seen.setdefault(f"key {item.key}", here)
            if first[0] == split:
                kept.append(item)
            else:
                overlaps.append(f"{here[1]} ({split}) is {first[1]} ({first[0]})")
        data.splits[split] = kept
    for number, example in enumerate(task.examples, 1):
        split, place = seen.get(normalise(example.problem), ("train", ""))
        require(split == "train", f"Example {number} of task.examples is {place} ({split}). Choose another example.")
    if overlaps:
        require(
            task.drop_overlap,
            f"The splits overlap in {len(overlaps):,} problem(s), ignoring case, spacing and Unicode form, so "
            "held-out success would not be held out. Remove them from the training data, or set "
            f"task.drop_overlap=true:{listing(overlaps)}",
        )
        data.warnings.append(f"Left out {len(overlaps):,} problem(s) that another split has:{listing(overlaps)}")
    if repeats:
        data.warnings.append(
            f"{len(repeats):,} held-out or dev problem(s) are repeats, and are left out:{listing(repeats)}"
        )
