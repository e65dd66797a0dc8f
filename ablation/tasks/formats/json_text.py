"""JSON and JSON lines."""

import json
import re
from typing import Any

from ablation.errors import UsageError, require
from ablation.tasks.formats.table import FloatText, IntText, Row

# A whole number that went through a float column loses its ".0".
DECODER = json.JSONDecoder(
    parse_int=IntText,
    parse_float=lambda digits: FloatText(digits.removesuffix(".0")),
    parse_constant=lambda word: None if word == "NaN" else FloatText(word),
    strict=False,
)

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")


def json_rows(text: str, name: str) -> list[Row]:
    """One value a line, values over several lines, or one document that holds them all."""
    rows: list[Row] = []
    line, counted, position = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            start = f", in the record that starts on line {line}" if line != error.lineno else ""
            raise UsageError(f"{name}, {where} is not valid JSON{start}: {error.msg}. Fix or remove it.") from error
        except RecursionError as error:
            raise UsageError(f"{name}, line {line} is nested too deeply. Keep only the fields needed.") from error
        rows.append((line, value))
    return list(enumerate(_records(rows[0][1], name), 1)) if len(rows) == 1 else rows


def _records(document: Any, name: str) -> list[Any]:
    """A list of records, such a list under one key, or columns as pandas and `datasets` write them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [
            dict(zip(map(str, document["columns"]), row, strict=False)) if isinstance(row, list) else row
            for row in document["data"]
        ]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if any(document[key][0].keys() & {"role", "from"} for key in lists):  # chat messages, so it is itself one record
        return [document]
    is_columns = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if is_columns and len(lists) < len(values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    require(len(lists) < 2, f"{name} holds several lists of records ({', '.join(lists)}). Give each its own file.")
    if lists:
        return document[lists[0]]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdecimal() for key in values[0]):
            return [{column: cells.get(key) for column, cells in document.items()} for key in values[0]]
        return values
    return [document]
