"""What a task gives: problems before they are split, checked and put into a template."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ablation.records import Message

SPLIT_NAMES = ("train", "dev", "held_out")
SUITE = "suite-"  # with a suite's name, the name of its split

_LISTED = 5
_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2013\u2014\u2212", "-")
)
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")


class Choice(NamedTuple):
    label: str  # the data's own, such as "b" or "2", or blank; the prompt letters choices from A
    text: str


@dataclass(frozen=True, slots=True)
class Item:
    prompt: str | tuple[Message, ...]
    answer: str
    difficulty: str = ""
    key: str = ""  # items with one key are the same problem, however they are worded or ordered
    source: str = ""  # "train.csv, row 12"
    solution: str = ""  # shown if the item becomes a worked example
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # all of its row but a column called "prompt"
    also_accepted: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()  # that its prompt offers
    fields: tuple[tuple[str, str], ...] = ()  # the names in the template that are columns, each with its cell
    parts: tuple[str, ...] = ()  # of an answer that is a whole list

    @property
    def text(self) -> str:
        """The problem itself, with the cells that the template adds; of chat messages, what the user says."""
        if isinstance(self.prompt, str):
            cells = [cell for _, cell in self.fields if cell]
            return "\n".join([*cells, self.prompt]).rstrip() if cells else self.prompt
        return "\n".join(message.content for message in self.prompt if message.role == "user")

    @property
    def shown(self) -> str:
        """`text`, with the other messages too."""
        return self.text if isinstance(self.prompt, str) else "\n".join(message.content for message in self.prompt)


@dataclass
class TaskData:
    splits: dict[str, list[Item]]  # "train" at least; the splits it lacks are taken out of that
    sources: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file read
    faults: list[str] = field(default_factory=list)  # rows that could not be read, each with its place
    warnings: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # the columns that no prompt shows
    is_mixed: bool = False  # any stretch of a split already stands for all of it, so it keeps its order


def fold(text: str) -> str:
    """`text` without differences of case, Unicode form, typographic quotes and dashes, or invisible characters."""
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)


def listing(lines: Sequence[str]) -> str:
    """The first few of `lines`, for the end of a message."""
    rest = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:_LISTED], *rest])
