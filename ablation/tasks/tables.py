"""Reads a data file or folder, in whichever format it has."""

import gzip
import io
import re
import zlib
from pathlib import Path

import chardet

from ablation.errors import UsageError, require
from ablation.tasks.formats.table import MAX_BYTES, IsHeader, Table, require_small
from ablation.tasks.formats.text import json_rows, read_delimited

_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook of the old kind, or one with a password. Save the sheet as CSV or .xlsx",
    b"\x1f\x8b": "compressed twice. Unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "compressed. Unpack it with unzstd",
    b"\xfd7zXZ": "compressed. Unpack it with unxz",
    b"BZh91AY": "compressed. Unpack it with bunzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_tables(path: Path, is_header: IsHeader, encoding: str | None = None) -> list[Table]:
    """The content decides the format, since a `.json` file often holds JSON lines and a `.csv` file tabs.

    The libraries for binary formats are slow to import, so each waits until it is needed.
    """
    name = str(path)
    if is_saved_data_set(path):
        from ablation.tasks.formats.arrow import saved_tables

        return saved_tables(path)
    content = _unpacked(path)
    if content.startswith(b"PK\x03\x04"):
        from ablation.tasks.formats.workbook import workbook_tables

        return workbook_tables(content, name, is_header)
    if content.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from ablation.tasks.formats.arrow import arrow_rows, parquet_rows

        return [Table(name, (parquet_rows if content.startswith(b"PAR1") else arrow_rows)(content, name))]
    for start, advice in _OTHER_FORMATS.items():
        require(not content.startswith(start), f"{path} is {advice}.")
    table = Table(name, [])
    text = _decode(content, encoding, table).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    require(text.strip(), f"{path} is empty.")
    if re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name, re.IGNORECASE) or re.match(r'\s*(\[\s*){0,2}\{\s*"', text):
        table.rows = json_rows(text, name)
    else:
        read_delimited(text, is_header, table)
    return [table]


def is_saved_data_set(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def files_of(path: Path) -> list[Path]:
    """Those whose contents decide what `read_tables` gives. `datasets` adds caches to a folder as it is used."""
    return sorted(path.rglob("data-*.arrow")) if path.is_dir() else [path]


def _unpacked(path: Path) -> bytes:
    require(
        not path.is_dir(),
        f"{path} is a folder that `datasets` did not save. Name the files in it, or give it as task.dataset={path}.",
    )
    try:
        require_small(path.stat().st_size, path)
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give the path of a data file.") from error
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"{path} is not a whole gzip file ({error}). Download or pack it again.") from error
        require_small(len(content), path)
    require(content[257:262] != b"ustar" or content[99], f"{path} is a tar archive. Unpack it, and name a file in it.")
    return content


def _decode(content: bytes, named: str | None, table: Table) -> str:
    encoding = named or chardet.detect(content, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)["encoding"]
    unreadable = f"{table.name} cannot be read as text. Save it as UTF-8, or name its encoding in task.encoding."
    require(encoding, unreadable)
    try:
        text = content.decode(str(encoding))
    except LookupError as error:
        raise UsageError(f"task.encoding={encoding} is no known encoding. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        invalid = f"{table.name} is not valid {encoding} ({error}). Correct task.encoding."
        raise UsageError(invalid if named else unreadable) from error
    if not named and encoding == "Windows-1252" and (sample := re.search(r".{0,20}[^\0-\x7f].{0,20}", text)):
        require("\0" not in text, unreadable)
        table.warnings.append(
            f"{table.name} is not valid UTF-8, so it was read as Windows-1252, as in {sample[0]!r}. "
            "If that is wrong, save it as UTF-8 or set task.encoding."
        )
    return text
