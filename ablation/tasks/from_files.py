"""Tasks that are read: from a user's files, or from a data set on the Hugging Face hub."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablation.errors import UsageError, require, suggest
from ablation.files import digest_file
from ablation.tasks.columns import Columns
from ablation.tasks.items import Item, TaskData
from ablation.tasks.tables import Table, read_table

Paths = str | list[str] | None

_HUB_SPLITS = {"train": "train", "dev": "validation", "held_out": "test"}
_SEPARATED = re.compile(r"[-+\N{MINUS SIGN}]?[$€£]?\d[\d\s']*[.,][\d.,]*\d(?:[eE][-+]?\d+)?\s?[%€]?")
_GROUPED = {
    ".": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[,\s']\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?\D*"),
    ",": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[.\s']\d{3})+|\d+)(?:,\d+)?(?:[eE][-+]?\d+)?\D*"),
}


def read_task(
    *,
    train: Paths = None,
    dev: Paths = None,
    held_out: Paths = None,
    dataset: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    difficulty_column: str | None = None,
    key_column: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    answer_use: str = "required",
) -> TaskData:
    """A split comes from its files if it has any. Without training files, the others come from `dataset`.

    `answer_use` comes from the verifier's signature.
    """
    require(
        train or dataset, "This task needs a file of problems: add task.train=PATH, and perhaps task.held_out=PATH."
    )
    columns = Columns(prompt_column, answer_column, difficulty_column, key_column, answer_use)
    tables = {} if train else hub_tables(str(dataset), subset, revision, _HUB_SPLITS)
    return read_splits({"train": train, "dev": dev, "held_out": held_out}, tables, columns, encoding, decimal)


def read_splits(
    files: dict[str, Paths], tables: dict[str, list[Table]], columns: Columns, encoding: str | None, decimal: str | None
) -> TaskData:
    """A split's `files` take the place of its `tables`."""
    require(decimal in (None, "point", "comma"), f"task.decimal must be point or comma, not {decimal!r}.")
    data = TaskData({})
    for split, given in files.items():
        if given:
            paths = [Path(str(path)).expanduser() for path in (given if isinstance(given, list) else [given])]
            tables[split] = [read_table(path, columns.is_header, encoding) for path in paths]
            data.sources |= {str(path.resolve()): digest_file(path) for path in paths}
    for split, parts in tables.items():
        data.splits[split] = [
            item for table in parts for item in _with_decimal_points(columns.items(table), table, decimal)
        ]
        data.faults += [fault for table in parts for fault in table.faults]
        data.warnings += [warning for table in parts for warning in table.warnings]
    return data


def hub_tables(dataset: str, subset: str | None, revision: str | None, names: dict[str, str]) -> dict[str, list[Table]]:
    """`names` maps our splits to the data set's. It must have the first."""
    import datasets

    try:
        loaded: Any = datasets.load_dataset(dataset, subset, revision=revision)
    except Exception as error:  # the hub client, Arrow and the builders have no common base class
        raise UsageError(
            f"Cannot load the data set '{dataset}': {error}. Check the name and the network, or give local files: "
            "task.train=PATH task.held_out=PATH."
        ) from error
    first = next(iter(names.values()))
    require(first in loaded, f"The data set '{dataset}' has no split '{first}'. {suggest(first, loaded)}")
    return {
        split: [Table(f"{dataset} ({name})", list(enumerate(loaded[name].to_list(), 1)))]
        for split, name in names.items()
        if name in loaded
    }


def _with_decimal_points(items: list[Item], table: Table, decimal: str | None) -> list[Item]:
    """Spreadsheets that separate cells with semicolons write two and a half as 2,5, and a thousand as 1.000."""
    numbers = [item for item in items if _SEPARATED.fullmatch(item.answer)]
    fitting = [mark for mark, form in _GROUPED.items() if all(form.fullmatch(item.answer) for item in numbers)]
    if numbers and decimal is None and table.delimiter == ";":
        require(
            len(fitting) == 1,
            f"{numbers[0].source}: the answers of this file, such as {numbers[0].answer!r}, do not show whether the "
            "point or the comma marks decimals. Set task.decimal=point or task.decimal=comma.",
        )
        decimal = "comma" if fitting == [","] else "point"
    elif decimal is None and fitting == [","]:
        example = next(item for item in numbers if not _GROUPED["."].fullmatch(item.answer))
        raise UsageError(
            f"{example.source}: the answer {example.answer!r} could be one number with a decimal comma, or a list. "
            "Set task.decimal=comma for the first, or task.decimal=point for the second."
        )
    if decimal != "comma":
        return items
    return [
        replace(item, answer=re.sub(r"[.\s']", "", item.answer).replace(",", "."))
        if _SEPARATED.fullmatch(item.answer) and _GROUPED[","].fullmatch(item.answer)
        else item
        for item in items
    ]
