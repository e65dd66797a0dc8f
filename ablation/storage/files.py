"""Stored files: written atomically, versioned, and readable after a crash."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ablation.errors import UsageError
from ablation.storage.migrations import FORMAT_VERSION, migrated
from ablation.storage.schema import to_plain

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors
_JSON_END = b"\n}\n"  # only the outermost brace is not indented


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_partial(path: Path) -> None:
    """Remove what a process that was killed left of its attempts to replace `path`."""
    for scratch in path.parent.glob(f".{path.name}.*.partial"):
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing_from_folder(path: Path) -> Iterator[Path]:
    """`replacing`, for a writer that keeps a scratch file of its own beside the one that it is given."""
    folder = scratch_beside(path)
    try:
        with replacing(folder / path.name) as scratch:
            yield scratch
        (folder / path.name).replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Any) -> None:
    """Write a dataclass or a mapping, with the format version."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **to_plain(record)}, indent=1) + "\n")


def claim(records: Mapping[Path, Any]) -> bool:
    """Create the folder of each path with its record in it: all of them, or none if another process was first at one.

    It takes no lock, since cluster file systems do not keep them: renaming a folder into place is the claim.
    """
    scratches = {path: path.parent.with_name(f".{uuid.uuid4().hex}.partial") for path in records}
    with ExitStack() as cleanup, ExitStack() as undo:
        for path, scratch in scratches.items():  # all that needs room on the disk comes before the first claim
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            write_json(scratch / path.name, records[path])
        for path, scratch in scratches.items():
            try:
                scratch.rename(path.parent)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    return False
                raise
            undo.callback(shutil.rmtree, path.parent, ignore_errors=True)
        undo.pop_all()
    return True


def is_cut_short(path: Path) -> bool:
    """Whether what `write_json` wrote has lost its end, as in a broken copy. A whole file is not read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(_JSON_END)))
            if file.read() != _JSON_END:
                read_as_stored(path)  # an editor may have laid it out anew
    except FileNotFoundError:
        return False
    except ValueError:
        return True
    return False


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote, in today's format whichever release wrote it."""
    try:
        return migrated(read_as_stored(path), path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def read_as_stored(path: Path) -> dict[str, Any]:
    """For checking hashes, which no migration may change."""
    return json.loads(path.read_text(encoding="utf-8-sig"))


def append_line(path: Path, record: Any) -> None:
    """Add one JSON line, on a line of its own even if a crash tore the last one."""
    line = json.dumps(to_plain(record)).encode() + b"\n"
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = b"\n" + line
        file.write(line)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines that `append_line` wrote; none if the file does not exist yet."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def safetensors_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, suppress(ValueError):
        if (size := int.from_bytes(file.read(8), "little")) <= _MAX_HEADER_BYTES:
            return dict(json.loads(file.read(size)))
    raise UsageError(f"{path} is not a safetensors file. If it is a Git LFS pointer or a broken copy, fetch it again.")


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
