"""Follows the splits that a source brings, makes those that it lacks, and checks that no problem is in two."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ablation.config import TaskConfig
from ablation.errors import require
from ablation.stats.seeds import stream_seed
from ablation.tasks.cells import Cells, is_blank, plain_name
from ablation.tasks.formats.table import Row, Table
from ablation.tasks.items import Item, TaskData, fold, listing

Source = list[Table]  # all that one file or folder holds

_MEANINGS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev")
    | dict.fromkeys(("test", "testing", "held", "heldout", "holdout"), "held_out")
)

_DIGITS_APART = re.compile(r"\d \d")


def share_out(given: dict[str, list[Source]], column: str | bool | None, warnings: list[str]) -> dict[str, list[Table]]:
    """Each split takes its own rows of its sources. Those for train also fill the splits that have no source."""
    shared: dict[str, list[Table]] = defaultdict(list)
    for split, source in ((split, source) for split, sources in given.items() for source in sources):
        pieces = [(label, piece) for table in source for label, piece in _by_label(table, column)]
        meanings = _meanings({label for label, _ in pieces})
        if split == "train" and meanings and "train" not in meanings.values():  # only the other splits are marked
            meanings = {label: meanings.get(label, "train") for label, _ in pieces}
        where = f"{source[0].name}{', and what is beside it' if len(source) > 1 else ''}"
        if column is False or split not in meanings.values():
            marked = sorted(label for label, meaning in meanings.items() if "train" in (split, meaning))
            if column is not False and (marked or len(source) > 1):
                what = f"the rows marked {marked}" if marked else f"the parts {[table.part for table in source]}"
                warnings.append(f"{where}: all of it is read as task.{split}, with {what}.")
            shared[split] += [piece for _, piece in pieces]
            continue
        left_out: Counter[str] = Counter()
        for label, piece in pieces:
            meaning = meanings.get(label)
            if meaning == split or (meaning and split == "train" and meaning not in given):
                shared[str(meaning)].append(piece)
            elif not (meaning and any(source is other for other in given.get(meaning, given.get("train", [])))):
                left_out[label] += len(piece.rows)
        if left_out:
            counts = ", ".join(f"{count:,} marked {label!r}" for label, count in left_out.most_common(5))
            warnings.append(
                f"{where}: task.{split} leaves out the rows of other splits: {counts}. To read them all, set "
                "task.split_column=false."
            )
    return {split: shared[split] for split in ("train", "dev", "held_out") if split in shared}


def _meanings(labels: set[str]) -> dict[str, str]:
    """Of those that name a split. "eval" is the held-out one unless that has another name."""
    words = {label: [word for word in re.findall("[a-z]+", label) if word in _MEANINGS] for label in labels}
    found = {label: _MEANINGS[own[-1]] for label, own in words.items() if own}
    return found | dict.fromkeys(labels & {"eval", "evaluation"}, "dev" if "held_out" in found.values() else "held_out")


def _by_label(table: Table, column: str | bool | None) -> list[tuple[str, Table]]:
    """The table's own name as a part comes before a column, unless the user has named that."""
    whole = [(plain_name(table.part), table.piece(table.rows))]
    is_named = isinstance(column, str)
    if column is False or (not is_named and _meanings({whole[0][0]})):
        return whole
    name = plain_name(column) if is_named else "split"
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        if not isinstance(row[1], Mapping) or not all(map(is_blank, row[1].values())):
            rows[_label(row[1], name)].append(row)
    if not _meanings(set(rows)):
        if is_named:  # not an error: a file for one split need not have the column that another is split by
            whole[0][1].warnings.append(
                f"{table.name} is not split by task.split_column={column}: no cell of such a column says train, "
                "validation or test."
            )
        return whole
    return [(label, table.piece(own, name)) for label, own in rows.items()]


def _label(record: Any, name: str) -> str:
    if not isinstance(record, Mapping):
        return ""
    if "." in name:
        cell = Cells(record).get(name)
    else:
        cell = next((cell for key, cell in record.items() if plain_name(key) == name), None)
    return "" if is_blank(cell) else plain_name(str(cell)).rstrip(".")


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
