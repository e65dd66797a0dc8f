"""Turns records with the usual column names, or with named ones, into items."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from ablation.errors import UsageError, suggest
from ablation.records import Message
from ablation.tasks.items import Item
from ablation.tasks.tables import Table

_USUAL = {
    "prompt": ("prompt", "question", "problem", "messages", "query", "input"),
    "answer": ("answer", "final_answer", "target", "ground_truth", "reward_model.ground_truth", "solution"),
    "difficulty": ("difficulty", "level"),
    "key": (),
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_TOTAL = re.compile(r"(grand |sub)?total:?|sum:?", re.IGNORECASE)
_MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are recognised."""

    prompt: str | None = None
    answer: str | None = None
    difficulty: str | None = None
    key: str | None = None
    answer_use: str = "required"  # by the verifier: "optional" if it reads other columns too, or "unused"
    likely: Mapping[str, str] = field(default_factory=dict)  # by role: a name that goes before the usual ones

    def is_header(self, cells: Sequence[str]) -> bool:
        names = set(map(_plain, cells))
        roles = ("prompt", "answer") if self.answer_use == "required" else ("prompt",)
        return all(names.intersection(self._candidates(role)) for role in roles)

    def items(self, table: Table) -> list[Item]:
        """The table's problems. Blank rows are skipped, and each unusable one is added to `table.faults`."""
        records = []
        for number, record in table.rows:
            if isinstance(record, Mapping):
                if not all(map(_is_blank, record.values())):
                    records.append((number, _flatten(record), record))
            elif not _is_blank(record):
                table.faults.append(
                    f'{table.name}, row {number}: not a record such as {{"question": ..., "answer": ...}}'
                )
        if not records:
            raise UsageError(table.faults[0] if table.faults else f"{table.name} holds no problems.")
        chosen = self._choose(set().union(*(flat for _, flat, _ in records)), table)
        # As in a data set, every row has every column.
        others = dict.fromkeys(name for _, _, record in records for name in record)
        others = {name: None for name in others if name and isinstance(name, str) and _plain(name) != "prompt"}
        needs_answer = self.answer_use == "required" or (self.answer_use == "optional" and "answer" in chosen)
        items = []
        for number, flat, record in records:
            source = f"{table.name}, row {number}"
            try:
                items.append(_item(flat, chosen, source, {name: record.get(name) for name in others}, needs_answer))
            except ValueError as error:
                table.faults.append(f"{source}: {error}")
        return items

    def _candidates(self, role: str) -> tuple[str, ...]:
        named = getattr(self, role)
        likely = (_plain(self.likely[role]),) if role in self.likely else ()
        return (*likely, *_USUAL[role]) if named is None else (_plain(named),)

    def _choose(self, names: set[str], table: Table) -> dict[str, str]:
        chosen: dict[str, str] = {}
        for role in _USUAL:
            if role == "answer" and self.answer_use == "unused" and self.answer is None:
                continue
            found = [name for name in self._candidates(role) if name in names]
            named = getattr(self, role)
            if found:
                chosen[role] = found[0]
                if others := [name for name in found[1:] if name != "solution" and role not in self.likely]:
                    table.warnings.append(
                        f"{table.name}: the {role} is read from {found[0]!r}, not {others[0]!r}. "
                        f"Set task.{role}_column to choose."
                    )
            elif named is not None:
                raise UsageError(f"{table.name} has no column {named!r}. {suggest(_plain(named), names)}")
            elif role == "answer" and self.answer_use == "optional" and chosen["prompt"] != "messages":
                table.warnings.append(f"{table.name} has no answer column, so the verifier's `answer` is blank.")
            elif role == "prompt" or (role == "answer" and chosen["prompt"] != "messages"):
                raise UsageError(
                    f"{table.name} has no {role} column: it has {sorted(names)[:20]}, and none is called "
                    f"{', '.join(_USUAL[role])}. Name it with task.{role}_column=NAME."
                )
        return chosen


@lru_cache(maxsize=1024)
def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip("\ufeff\u200b# \t\n").casefold())


def _flatten(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Plain names, with one level of nesting as `outer.inner`."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            flat |= {f"{_plain(name)}.{_plain(inner)}": cell for inner, cell in value.items()}
        else:
            flat[_plain(name)] = value
    return flat


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _item(
    record: dict[str, Any], chosen: dict[str, str], source: str, others: dict[str, Any], needs_answer: bool
) -> Item:
    def cell(role: str) -> str:
        return _text(record.get(chosen[role]), role) if role in chosen else ""

    prompt = _prompt(record.get(chosen["prompt"]))
    answer, solution = cell("answer"), record.get("solution")
    if not isinstance(prompt, str) and prompt[-1].role == "assistant":
        # A finished conversation. Its last turn gives the answer away, so it cannot stay in the prompt.
        prompt, solution = prompt[:-1], prompt[-1].content
        answer = answer if "answer" in chosen else solution
    shown = _text(solution, "solution") if isinstance(solution, str) else ""
    item = Item(prompt, answer, cell("difficulty"), cell("key"), source, shown or answer, others)
    if not item.text:
        raise ValueError(
            "the prompt is blank" if isinstance(prompt, str) else "no message has the role 'user' and text"
        )
    if _TOTAL.fullmatch(item.text):
        raise ValueError(f"{item.text!r} is a spreadsheet's total, not a problem")
    if needs_answer and not answer:
        raise ValueError("the answer is blank")
    return item


def _prompt(value: Any) -> str | tuple[Message, ...]:
    if isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value.lstrip()):
        value = _parse_cell(value.strip())
    if not isinstance(value, list | tuple) or not value:
        return _text(value, "prompt")
    return tuple(map(_message, value))


def _parse_cell(cell: str) -> Any:
    """Messages in a CSV cell are JSON, or the Python literal that pandas writes."""
    for parse in json.loads, ast.literal_eval:
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError("the prompt starts like chat messages, but is not valid JSON")


def _message(value: Any) -> Message:
    fields = _flatten(value) if isinstance(value, Mapping) else {}
    if not {"role", "content"} <= fields.keys():
        raise ValueError("the prompt must be text, or a list of messages that each have a role and content")
    content = fields["content"]
    if isinstance(content, list):
        content = "".join(_text_parts(content))
    return Message(_text(fields["role"], "role").lower(), _text(content, "message"))


def _text_parts(parts: list[Any]) -> Iterable[str]:
    for part in parts:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise ValueError("a message holds something other than text")
        yield part["text"]


def _text(value: Any, role: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        if control := _CONTROL.search(value):
            raise ValueError(
                f"the {role} holds the control character {control[0]!r}; "
                r"in JSON, a backslash is written twice, as in \\frac and \\boxed"
            )
        if not value.isascii():
            if _SURROGATE.search(value):
                raise ValueError(f"the {role} holds half of a Unicode character, as text that was cut short does")
            value = unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ")
        return value.replace("\r\n", "\n").strip()
    if value is None:
        return ""
    if isinstance(value, Real | Decimal):
        return str(value).lower().removesuffix(".0")
    raise ValueError(f"the {role} must be text or a number, not a {type(value).__name__}")
