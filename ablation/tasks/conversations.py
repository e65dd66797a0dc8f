"""Reads chat messages, in the spellings that data sets use."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ablation.records import Message
from ablation.tasks.cells import cell_text, nested, plain_name

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TURN_MARKER = re.compile(r"<\|\w+\|>|<\uff5c[^<>\s]+\uff5c>|<(?:start|end)_of_turn>|\[/?INST\]")


def has_turn_markers(text: str) -> bool:
    """Whether a chat template has written this text. One marker alone may be what a question is about."""
    return len(_TURN_MARKER.findall(text)) > 1


def as_record(row: Any) -> Any:
    """A row that is a bare list of turns, one of which may carry the reference."""
    if not (isinstance(row, list) and row and all(isinstance(turn, Mapping) for turn in row)):
        return row
    truths = [turn["ground_truth"] for turn in row if turn.get("ground_truth") is not None]
    return {"messages": row} | ({"ground_truth": truths[-1]} if truths else {})


def read_prompt(value: Any) -> str | tuple[Message, ...]:
    """ValueError says why a cell is neither text nor messages."""
    if isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value):
        value = nested(value)
        if isinstance(value, str):
            raise ValueError("the prompt starts like chat messages, but is not valid JSON")
    if not isinstance(value, list | tuple) or not value:
        return _text(value, "prompt")
    turns = tuple(_message(turn, is_last=index == len(value)) for index, turn in enumerate(value, 1))
    if not any(turn.role == "user" and has_turn_markers(turn.content) for turn in turns):
        return turns
    if len(turns) > 1:
        raise ValueError("one of its messages is a whole chat with its turn markers. Keep either that or the others")
    return turns[0].content


def _text(cell: Any, role: str, is_open: bool = False) -> str:
    """The model goes on from the very end of an open turn, so the space there stays."""
    return cell_text(cell, role, strip=not (is_open or (isinstance(cell, str) and has_turn_markers(cell))))


def _message(turn: Any, is_last: bool) -> Message:
    fields = {plain_name(name): cell for name, cell in turn.items()} if isinstance(turn, Mapping) else {}
    role = next((fields[name] for name in ("role", "from") if name in fields), None)
    said = [fields[name] for name in ("content", "value") if name in fields]
    if role is None or not (said or "ground_truth" in fields):
        raise ValueError("the prompt must be text, or a list of messages that each have a role and content")
    content = said[0] if said else None
    if isinstance(content, list):
        content = "".join(_text_parts(content))
    role = cell_text(role, "role").lower()
    role = _ROLES.get(role, role)
    return Message(role, _text(content, "message", is_open=is_last and role == "assistant"))


def _text_parts(parts: list[Any]) -> Iterable[str]:
    for part in parts:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise ValueError("a message holds something other than text")
        yield part["text"]
