"""The frozen splits, which are all that a job knows of its task."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ablation.errors import UsageError
from ablation.records import ChatOptions, Message, Problem
from ablation.storage.files import replacing
from ablation.storage.migrations import FORMAT_VERSION, migrated


def read_train(data: Path) -> list[Problem]:
    return _read_split(data, "train")


def read_dev(data: Path) -> list[Problem]:
    return _read_split(data, "dev")


def write_split(data: Path, split: str, problems: Sequence[Problem]) -> str:
    """Freeze a split. Its hash covers prompts, answers and difficulties in order, not the file they came from."""
    rows = [
        [p.prompt if isinstance(p.prompt, str) else [[m.role, m.content] for m in p.prompt], p.answer, p.difficulty]
        for p in problems
    ]
    stored = {"format_version": FORMAT_VERSION, "problems": rows, "sources": [p.source for p in problems]}
    stored["families"] = [p.family for p in problems]
    stored["columns"] = [p.columns for p in problems]
    chat = problems[0].chat if problems else ChatOptions()
    further: dict[str, object] = {} if chat == ChatOptions() else {"chat": asdict(chat)}
    if any(p.also_accepted for p in problems):
        further["also_accepted"] = [p.also_accepted for p in problems]
    stored |= further
    with replacing(data / f"{split}.json.gz") as scratch:
        scratch.write_bytes(gzip.compress(_as_json(stored, split).encode(), compresslevel=4, mtime=0))
    return hashlib.sha256(json.dumps([rows, further] if further else rows).encode()).hexdigest()


def _as_json(stored: dict, split: str) -> str:
    """A cell that JSON has no type for, such as a date, is kept as text, and an array as a list."""
    try:
        return json.dumps(stored, skipkeys=True, default=lambda cell: getattr(cell, "tolist", cell.__str__)())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"A column of the {split} split nests too deeply to be stored. Flatten it.") from error


def problem_id(split: str, index: int) -> str:
    return f"{split}-{index}"


def _read_split(data: Path, split: str) -> list[Problem]:
    path = data / f"{split}.json.gz"
    try:
        stored = migrated(json.loads(gzip.decompress(path.read_bytes())), path)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UsageError(f"The frozen split {path} is missing or damaged ({error}). Restore it from a copy.") from error
    also_accepted = stored.get("also_accepted")
    chat = ChatOptions(**stored.get("chat", {}))
    return [
        Problem(
            problem_id(split, index),
            prompt if isinstance(prompt, str) else tuple(Message(*message) for message in prompt),
            answer,
            difficulty,
            stored["sources"][index],
            stored["families"][index],
            stored["columns"][index],
            tuple(also_accepted[index]) if also_accepted else (),
            chat,
        )
        for index, (prompt, answer, difficulty) in enumerate(stored["problems"])
    ]
