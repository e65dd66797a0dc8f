"""Tasks that are read: from a user's files, or from a data set on the Hugging Face hub."""

from itertools import chain
from pathlib import Path
from typing import Any

from ablation.errors import UsageError, require, suggest
from ablation.storage.files import digest_file
from ablation.tasks.answers import with_decimal_points, without_float_zero, without_rounded
from ablation.tasks.choices import letter_answers
from ablation.tasks.columns import Columns, Reading
from ablation.tasks.formats.table import Table
from ablation.tasks.items import Item, TaskData
from ablation.tasks.rows import read_items
from ablation.tasks.splitting import share_out
from ablation.tasks.tables import files_of, is_saved_data_set, read_tables

Paths = str | list[str] | None

_USUAL_SPLITS = {"dev": "validation", "held_out": "test"}


def read_task(
    *,
    train: Paths = None,
    dev: Paths = None,
    held_out: Paths = None,
    dataset: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    train_split: str = "train",
    dev_split: str | None = None,
    held_out_split: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    difficulty_column: str | None = None,
    key_column: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    answer_use: str = "required",
    reading: Reading | None = None,
) -> TaskData:
    """A split comes from its files if it has any. Without training files, the others come from `dataset`.

    `answer_use` comes from the verifier's signature, and `reading` from the rest of the config.
    """
    require(
        train or dataset, "This task needs a file of problems: add task.train=PATH, and perhaps task.held_out=PATH."
    )
    columns = Columns(
        prompt_column, answer_column, difficulty_column, key_column, answer_use, reading=reading or Reading()
    )
    given = {"train": train_split, "dev": dev_split, "held_out": held_out_split}
    named = {split: str(name) for split, name in given.items() if name}
    if not train and named == {"train": "train"} and is_saved_data_set(Path(str(dataset)).expanduser()):
        train = dataset
    tables = {} if train else data_set_tables(str(dataset), subset, revision, named, _USUAL_SPLITS)
    return read_splits({"train": train, "dev": dev, "held_out": held_out}, tables, columns, encoding, decimal)


def read_splits(
    files: dict[str, Paths], tables: dict[str, list[Table]], columns: Columns, encoding: str | None, decimal: str | None
) -> TaskData:
    """A split's `files` take the place of its `tables`."""
    require(decimal in (None, "point", "comma"), f"task.decimal must be point or comma, not {decimal!r}.")
    data = TaskData({})
    named = {split: _paths(paths) for split, paths in files.items() if paths}
    read = {path: read_tables(path, columns.is_header, encoding) for path in dict.fromkeys(chain(*named.values()))}
    data.sources = {str(file.resolve()): digest_file(file) for path in read for file in files_of(path)}
    sources = {split: [own] for split, own in tables.items()}
    sources |= {split: [read[path] for path in paths] for split, paths in named.items()}
    shared = share_out(sources, columns.reading.task.split_column, data.warnings)
    parts = {split: [(table, _items(table, columns, decimal)) for table in own] for split, own in shared.items()}
    every = list(chain(*parts.values()))
    if not columns.reading.is_own_verifier or columns.reading.task.choice_answers:
        letter_answers(every, columns.reading.task.choice_answers)
    data.splits = {split: [item for _, items in own for item in items] for split, own in parts.items()}
    # The pieces of one table each repeat what was said of it.
    data.faults += dict.fromkeys(fault for table, _ in every for fault in table.faults)
    data.warnings += dict.fromkeys(warning for table, _ in every for warning in table.warnings)
    data.unseen = list(dict.fromkeys(name for table, _ in every for name in table.unseen))
    return data


def _items(table: Table, columns: Columns, decimal: str | None) -> list[Item]:
    items = with_decimal_points(read_items(table, columns), table, decimal)
    if not columns.reading.task.exact_numbers:
        items = without_rounded(items, table)
    return without_float_zero(items) if columns.reading.compares_values else items


def _paths(given: str | list[str]) -> list[Path]:
    return [Path(str(path)).expanduser() for path in (given if isinstance(given, list) else [given])]


def data_set_tables(
    dataset: str, subset: str | None, revision: str | None, named: dict[str, str], usual: dict[str, str]
) -> dict[str, list[Table]]:
    """Both map our splits to the data set's. It must have those that are `named`."""
    import datasets

    try:
        if is_saved_data_set(folder := Path(dataset).expanduser()):
            loaded: Any = datasets.load_from_disk(str(folder))
        else:
            loaded = datasets.load_dataset(dataset, subset, revision=revision)
    except Exception as error:  # the hub client, Arrow and the builders have no common base class
        raise UsageError(
            f"Cannot load the data set '{dataset}': {error}. Check the name and the network, or give local files: "
            "task.train=PATH task.held_out=PATH."
        ) from error
    require(isinstance(loaded, dict), f"{dataset} was saved without splits. Give it as a file's path is given.")
    for name in named.values():
        require(name in loaded, f"The data set '{dataset}' has no split '{name}'. {suggest(name, loaded)}")
    names = {split: name for split, name in usual.items() if name in loaded and name not in named.values()} | named
    return {
        split: [Table(f"{dataset} ({name})", list(enumerate(loaded[name].to_list(), 1)))]
        for split, name in names.items()
    }
