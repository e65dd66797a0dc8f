"""Excel workbooks."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from ablation.errors import UsageError
from ablation.tasks.formats.table import MAX_LINES_ABOVE_HEADER, IsHeader, Table, no_header, require_small

_MAX_ROWS = 1 << 20  # Excel's own limit


def workbook_tables(content: bytes, name: str, is_header: IsHeader) -> list[Table]:
    """One for each visible sheet that has the header. A formula gives the value that was saved with it."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            require_small(sum(member.file_size for member in archive.infolist()), name)
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions, which are of no use here
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
        ):
            return _tables(book.worksheets, name, is_header)
    except UsageError:
        raise
    except Exception as error:  # from zipfile, the XML parser or openpyxl, which have no common base class
        raise UsageError(
            f"{name} is not a whole .xlsx workbook ({error}). Save the sheet as CSV or .xlsx, or unpack a zip archive."
        ) from error


def _tables(sheets: list[Any], name: str, is_header: IsHeader) -> list[Table]:
    tables, unread, start = [], [], ""
    for sheet in sheets:
        lines = _lines(sheet)
        header = None
        for _, cells in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
            start = start or ",".join(cells)
            if is_header(cells) and sheet.sheet_state == "visible":
                header = cells
                break
            unread.append(sheet.title)
        if header:
            tables.append(Table(f"{name} ({sheet.title})" if len(sheets) > 1 else name, [], part=sheet.title))
            tables[-1].add_below(header, lines)
    if not tables:
        raise no_header(name, start)
    if unread := sorted(set(unread) - {table.part for table in tables}):
        tables[0].warnings.append(f"{name}: the sheets {unread} are hidden or lack the header, and are not read.")
    return [table for table in tables if table.rows or table.faults] or tables[:1]


def _lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some writers state a size that is too small
    for number, row in enumerate(islice(sheet.iter_rows(values_only=True), _MAX_ROWS), 1):
        if any(value is not None for value in row):
            yield number, list(map(_shown, row))


def _shown(value: Any) -> str:
    """A spreadsheet keeps 15 digits, and 0.1 + 0.2 is 0.3 in it."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.15G}" if abs(value) >= 1 else f"{value:.15g}"
    return "" if value is None else unescape(str(value))
