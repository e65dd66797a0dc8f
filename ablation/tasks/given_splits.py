"""Follows the splits that a source brings: in a column, as the sheets of a workbook, or as a saved data set's."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ablation.tasks.cells import Cells, is_blank, plain_name
from ablation.tasks.formats.table import Row, Table

Source = list[Table]  # all that one file or folder holds

_MEANINGS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev")
    | dict.fromkeys(("test", "testing", "held", "heldout", "holdout"), "held_out")
)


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
