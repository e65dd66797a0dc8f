"""CSV and TSV."""

import csv
import io
from collections.abc import Iterator
from itertools import islice

from ablation.errors import UsageError, require
from ablation.tasks.formats.table import MAX_BYTES, MAX_LINES_ABOVE_HEADER, IsHeader, Table, no_header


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
    raise UsageError(no_header(name, opening.partition("\n")[0]))


def _split(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
