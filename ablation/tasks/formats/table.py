"""What every format is read into."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ablation.errors import UsageError, require

MAX_BYTES = 1 << 30
MAX_LINES_ABOVE_HEADER = 20

Row = tuple[int, Any]  # the number that an editor or a spreadsheet shows, and the record
IsHeader = Callable[[Sequence[str]], bool]


class IntText(str):
    """A number that the file stores as one. It is read as its digits, so that no reference is rounded."""

    __slots__ = ()


class FloatText(str):
    __slots__ = ()


def with_numbers(cell: Any) -> Any:
    """The cell with the types that its file gave it."""
    if isinstance(cell, IntText):
        return int(cell) if len(cell) <= sys.get_int_max_str_digits() else str(cell)
    if isinstance(cell, FloatText):
        return float(cell)
    if isinstance(cell, dict):
        return dict(zip(cell, map(with_numbers, cell.values()), strict=True))
    return list(map(with_numbers, cell)) if isinstance(cell, list) else cell


@dataclass
class Table:
    name: str
    rows: list[Row]
    delimiter: str = ""  # of a CSV or TSV file
    part: str = ""  # its name within its source: a workbook's sheet, or a data set's split
    split_column: str = ""  # by which its rows were chosen
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unseen: tuple[str, ...] = ()  # the columns that no prompt shows

    def piece(self, rows: list[Row], split_column: str = "") -> "Table":
        return replace(self, rows=rows, split_column=split_column, faults=[*self.faults], warnings=[*self.warnings])

    def add_below(self, header: Sequence[str], lines: Iterable[tuple[int, Sequence[str]]]) -> None:
        """Add the numbered lines of a grid as records."""
        names = [cell.strip() for cell in header]
        named = list(filter(None, names))
        if len(set(named)) < len(named):
            repeated = min(name for name in named if named.count(name) > 1)
            raise UsageError(f"{self.name} has several columns named {repeated!r}. Rename all but one.")
        width = names.index(named[-1]) + 1
        fix = f"put quotes around a cell that holds {self.delimiter!r}" if self.delimiter else "name their columns"
        for number, cells in lines:
            if any(cell.strip() for cell in cells[width:]):
                self.faults.append(f"{self.name}, row {number}: more cells than the header has names; {fix}")
            elif [cell.strip("\ufeff ") for cell in cells] != names:  # files joined with `cat` repeat their header
                self.rows.append((number, dict(zip(names, cells, strict=False))))


def require_small(size: int, name: object) -> None:
    require(size <= MAX_BYTES, f"{name} holds more than {MAX_BYTES >> 30} GiB of data. Use a sample of it.")


class NoHeader(UsageError):
    """A reader of other things than problems says in its own words which header it wants."""


def no_header(name: str, start: str) -> NoHeader:
    return NoHeader(
        f"{name} has no header row that names a prompt column and an answer column; it starts with {start[:100]!r}. "
        "Add a header such as `question,answer`, or set task.prompt_column and task.answer_column."
    )
