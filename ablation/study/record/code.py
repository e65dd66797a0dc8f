"""The user's own code, as a study first saw it. The copies are for putting a file back, and are never run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ablation.host.source import Module
from ablation.storage.files import claim, digest_file
from ablation.study.record.results import read_record

CODE = "frozen_code"
_RECORD = "source.json"


class CodeChanged(BaseException):
    """Not an `Exception`, so that no gate, verifier or user's handler takes it for a fault of its own."""


@dataclass(frozen=True)
class Source:
    """It is known by its name, so that the same module cannot come back changed from another place."""

    module: str
    path: str
    sha256: str


def freeze_source(study: Path, module: Module, text: bytes) -> None:
    """Record a module if it is new to the study. Raises CodeChanged if the study knows it with other contents."""
    source = Source(module.name, str(module.path.absolute()), hashlib.sha256(text).hexdigest())
    record = study / CODE / module.name / _RECORD
    if not record.exists() and claim(record, source):
        record.with_name(module.path.name).write_bytes(text)
    if (frozen := read_record(Source, record)) and frozen.sha256 != source.sha256:
        raise CodeChanged(_refusal(study, frozen, module.path))


def frozen_sources(study: Path) -> list[Source]:
    return list(filter(None, (read_record(Source, path) for path in sorted(study.glob(f"{CODE}/[!.]*/{_RECORD}")))))


def changed_code(study: Path) -> str | None:
    """Why no more jobs may run, if a file has changed. One that is gone fails whichever job imports it."""
    for source in frozen_sources(study):
        if (path := Path(source.path)).is_file() and digest_file(path) != source.sha256:
            return _refusal(study, source, path)
    return None


def _refusal(study: Path, frozen: Source, path: Path) -> str:
    copy = study / CODE / frozen.module / Path(frozen.path).name
    return (
        f"The code in {path} has changed since this study froze it, so results from before and after would not "
        f"compare. Put it back from {copy} and `ablate resume`, or start a new study."
    )
