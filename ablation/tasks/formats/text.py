"""CSV, TSV, JSON and JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ablation.errors import UsageError, require
from ablation.tasks.formats.table import (
    MAX_BYTES,
    MAX_LINES_ABOVE_HEADER,
    FloatText,
    IntText,
    IsHeader,
    Row,
    Table,
    no_header,
)

# A whole number that went through a float column loses its ".0".
DECODER = json.JSONDecoder(
    parse_int=IntText,
    parse_float=lambda digits: FloatText(digits.removesuffix(".0")),
    parse_constant=lambda word: None if word == "NaN" else FloatText(word),
    strict=False,
)

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")


def read_delimited(text: str, is_header: IsHeader, table: Table) -> None:
    csv.field_size_limit(MAX_BYTES)
    text = text.rstrip("\x1a")
    table.delimiter = _find_delimiter(text, is_header, table.name)
    records: list[list[str]] = []
    try:
        records.extend(_split(text, table.delimiter, strict=True))
    except csv.Error as error:
        require(
            table.delimiter == "\t",
            f"{table.name}, row {len(records) + 1} has a stray or unclosed quote ({error}). "
            'Put the cell in quotes, and write each quote inside it as "".',
        )
        records = [line.split("\t") for line in text.split("\n")]  # plain TSV, in which a quote is only a quote
    lines = enumerate(records, 1)
    header = next((cells for _, cells in lines if is_header(cells)), None)
    if header is None:
        raise UsageError(f'{table.name} has a stray or unclosed quote. Write each quote inside a cell as "".')
    table.add_below(header, lines)


def _find_delimiter(text: str, is_header: IsHeader, name: str) -> str:
    """The one under which some early line names the columns wanted; counting characters is fooled by prose."""
    opening = text.lstrip()[:100_000]
    for delimiter in ",;\t|":
        if any(map(is_header, islice(_split(opening, delimiter, strict=False), MAX_LINES_ABOVE_HEADER + 1))):
            return delimiter
    raise no_header(name, opening.partition("\n")[0])


def _split(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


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
