"""Reads JSONL, JSON, CSV, TSV and Parquet files as people save them. It knows nothing of problems."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ablation.errors import UsageError, require

MAX_BYTES = 1 << 30
MAX_LINES_ABOVE_HEADER = 20

Row = tuple[int, Any]  # the number that an editor or a spreadsheet shows, and the record
IsHeader = Callable[[Sequence[str]], bool]

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")


@dataclass
class Table:
    name: str
    rows: list[Row]
    delimiter: str = ""  # of a CSV or TSV file
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_table(path: Path, is_header: IsHeader, encoding: str | None = None) -> Table:
    """The content decides the format, since a `.json` file often holds JSON lines and a `.csv` file tabs."""
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES >> 30} GiB. Use a sample of it.")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give the path of a data file.") from error
    table = Table(str(path), [])
    if content.startswith(b"PAR1"):
        table.rows = _parquet_rows(path)
        return table
    for start, advice in _OTHER_FORMATS.items():
        require(not content.startswith(start), f"{path} is {advice}.")
    text = _decode(content, encoding, table).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    require(text.strip(), f"{path} is empty.")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        table.rows = _json_rows(text, table.name)
    else:
        _read_delimited(text, is_header, table)
    return table


def _decode(content: bytes, encoding: str | None, table: Table) -> str:
    chosen = encoding or next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    if not chosen and b"\0" in content[:2]:
        chosen = "utf-16-le" if content[0] else "utf-16-be"
    try:
        return content.decode(chosen or "utf-8")
    except LookupError as error:
        raise UsageError(f"task.encoding={encoding} is no known encoding. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        fault = f"{table.name}, line {line} is not valid {chosen or 'UTF-8'}"
    text = content.decode("cp1252", "replace")
    # Some valid UTF-8 in the file means that it is damaged or mixed, and then any one encoding garbles part of it.
    is_legacy = not chosen and content.decode("utf-8", "ignore").isascii() and not re.search("[\0\ufffd]", text)
    require(is_legacy, f"{fault}. Save the file as UTF-8, or name its encoding in task.encoding.")
    table.warnings.append(f"{fault}, so the file was read as Windows-1252. If that is wrong, set task.encoding.")
    return text


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            unpacked = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            require(unpacked <= MAX_BYTES, f"{path} unpacks to over {MAX_BYTES >> 30} GiB. Use a sample of it.")
            table = file.read()
        # Arrow prints the float32 0.1 as "0.1", where Python would see 0.10000000149.
        columns = [
            column.cast(pa.string()) if pa.types.is_floating(column.type) else column for column in table.columns
        ]
        return list(enumerate(pa.table(columns, table.column_names).to_pylist(), 1))
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Download or export it again.") from error


def _json_rows(text: str, name: str) -> list[Row]:
    """One value a line, values over several lines, or one document that holds them all."""
    # Numbers stay text, so that none is rounded. A whole number that went through a float column loses its ".0".
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=lambda digits: digits.removesuffix(".0"), parse_constant=str, strict=False
    )
    rows: list[Row] = []
    line, counted, position = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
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
    if any("role" in document[key][0] for key in lists):  # chat messages: the document is itself the one record
        return [document]
    require(len(lists) < 2, f"{name} holds several lists of records ({', '.join(lists)}). Give each its own file.")
    if lists:
        return document[lists[0]]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdecimal() for key in values[0]):
            return [{column: cells.get(key) for column, cells in document.items()} for key in values[0]]
        return values
    return [document]


def _read_delimited(text: str, is_header: IsHeader, table: Table) -> None:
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
    start = next((index for index, cells in enumerate(records) if is_header(cells)), None)
    if start is None:
        raise UsageError(f'{table.name} has a stray or unclosed quote. Write each quote inside a cell as "".')
    header = [cell.strip() for cell in records[start]]
    repeated = {name for name in header if name and header.count(name) > 1}
    require(not repeated, f"{table.name} has several columns named {min(repeated, default='')!r}. Rename all but one.")
    width = max(index for index, name in enumerate(header, 1) if name)
    for number, cells in enumerate(records[start + 1 :], start + 2):
        if any(cell.strip() for cell in cells[width:]):
            table.faults.append(
                f"{table.name}, row {number}: more cells than the header has names; "
                f"put quotes around a cell that holds {table.delimiter!r}"
            )
        elif [cell.strip("\ufeff ") for cell in cells] != header:  # files joined with `cat` repeat their header
            table.rows.append((number, dict(zip(header, cells, strict=False))))


def _find_delimiter(text: str, is_header: IsHeader, name: str) -> str:
    """The one under which some early line names the columns wanted; counting characters is fooled by prose."""
    opening = text.lstrip()[:100_000]
    for delimiter in ",;\t|":
        if any(map(is_header, islice(_split(opening, delimiter, strict=False), MAX_LINES_ABOVE_HEADER + 1))):
            return delimiter
    first_line = opening.partition("\n")[0][:100]
    raise UsageError(
        f"{name} has no header row that names a prompt column and an answer column; it starts with {first_line!r}. "
        "Add a header such as `question,answer`, or set task.prompt_column and task.answer_column."
    )


def _split(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
