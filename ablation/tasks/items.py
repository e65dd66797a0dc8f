"""What a task gives: problems before they are split, checked and put into a template."""

import unicodedata
from dataclasses import dataclass, field

from ablation.records import Message

SPLITS = ("train", "dev", "held_out")


@dataclass(frozen=True, slots=True)
class Item:
    prompt: str | tuple[Message, ...]
    answer: str
    difficulty: str = ""
    key: str = ""  # items with one key are the same problem, however they are worded or ordered
    source: str = ""  # "train.csv, row 12"

    @property
    def text(self) -> str:
        """The problem itself: of chat messages, what the user says."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(message.content for message in self.prompt if message.role == "user")


@dataclass
class TaskData:
    splits: dict[str, list[Item]]  # "train" at least; the splits it lacks are taken out of that
    sources: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file read
    faults: list[str] = field(default_factory=list)  # rows that could not be read, each with its place
    warnings: list[str] = field(default_factory=list)


def fold(text: str) -> str:
    """`text` without differences of case and Unicode form."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
