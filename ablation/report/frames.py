"""Records as pandas frames, and frames as CSV."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

from ablation.report.text import spreadsheet_text
from ablation.stats.intervals import Interval

_ENDS = {"": "mean", "_low": "low", "_high": "high"}


def frame_of_rows(rows: Sequence[Sequence[Any]], columns: list[str]) -> pd.DataFrame:
    try:
        return pd.DataFrame(rows, columns=columns)
    except UnicodeEncodeError:  # pandas keeps text as UTF-8, which has no room for a lone surrogate
        escaped = [[v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in r] for r in rows]
        return pd.DataFrame(escaped, columns=columns)


def frame_of_records(schema: type, records: Iterable[Any], without: Iterable[str] = ()) -> pd.DataFrame:
    """A row a dataclass. An interval becomes three columns: NAME, NAME_low and NAME_high."""
    kept = list(records)
    columns: dict[str, list] = {}
    numbers: list[str] = []
    for field in (field for field in fields(schema) if field.name not in without):
        values = [getattr(record, field.name) for record in kept]
        parts = {field.name: values}
        if field.type == Interval | None:
            parts = {field.name + suffix: [v and getattr(v, end) for v in values] for suffix, end in _ENDS.items()}
        if field.type in (Interval | None, float | None, float):
            numbers += parts
        columns |= parts
    return frame_of_rows(list(zip(*columns.values(), strict=True)), list(columns)).astype(dict.fromkeys(numbers, float))


def to_csv(frame: pd.DataFrame) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, tuple):
            value = " ".join(map(str, value))
        return spreadsheet_text(value) if isinstance(value, str) else value

    texts = {name: frame[name].map(cell) for name in frame if not pd.api.types.is_numeric_dtype(frame[name])}
    return frame.assign(**texts).to_csv(index=False, lineterminator="\n")
