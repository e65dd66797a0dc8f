"""Finds the columns that the model does not see, and asks about those that may be a part of the problem."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ablation.errors import UsageError
from ablation.tasks.cells import Cells, is_blank, nested, plain_name
from ablation.tasks.conversations import has_turn_markers
from ablation.tasks.items import Item, fold

# By the last word of a column's name.
_IDS = {"id", "uid", "uuid", "guid", "qid", "idx", "index", "no", "number", "hash", "url", "link", "path", "file"}
_LABELS = {
    *("label", "tag", "topic", "subtopic", "subject", "category", "categories", "subcategory", "type", "kind", "class"),
    *("domain", "field", "subfield", "area", "skill", "ability", "level", "difficulty", "grade", "split", "subset"),
    *("source", "origin", "dataset", "author", "contest", "competition", "exam", "chapter", "year", "date", "license"),
    *("language", "lang", "status", "version", "keyword", "remark", "comment", "reviewer", "reference"),
    *("src", "book", "textbook", "section", "page", "classes", "reason"),
}
# By any word of it: the answer once more, or the way to it.
_SOLUTIONS = {
    *("answer", "solution", "explanation", "rationale", "reasoning", "working", "worked", "step", "cot", "thought"),
    *("derivation", "generation", "response", "completion", "output", "truth", "gold", "equation", "formula"),
    *("messages", "conversations", "proof", "work", "soln"),
}
_OFFERED = {"possible", "candidate", "choice", "option"}  # answers to choose among
_ABOUT_THE_ROW = ("meta", "metadata", "extra_info", "info", "reward_model")  # and so is all that they hold

_NUMBER = re.compile(r"[-+]?[\d.,]*+(?:[eE][-+]?\d+)?%?")
_ID = re.compile(r"https?://\S+|[0-9a-f-]{16,}|[a-z]+[\w./:#-]*\d[\w.]*|\d{4}-\d\d-\d\d.{0,24}", re.IGNORECASE)
_WORDS_OF_A_LABEL = 4
_LISTED = 20


def unseen_columns(rows: Sequence[tuple[Item, Mapping[str, Any]]], used: Collection[str]) -> dict[str, list[Any]]:
    """By plain name, the cells of each column that some prompt leaves out. A mapping is there as its fields."""
    outer = {name.rpartition(".")[0] for _, cells in rows for name in cells}
    found: dict[str, list[Any]] = defaultdict(list)
    for item, cells in rows:
        for name, cell in cells.items():
            if not (name in outer or is_blank(cell) or _is_under(name, used) or _shows(item, cell)):
                found[name].append(cell)
    return {name: cells for name, cells in found.items() if name}


def require_harmless(
    unseen: dict[str, list[Any]], rows: Sequence[tuple[Item, Cells]], dismissed: Collection[str], table: str
) -> None:
    items, spellings = [item for item, _ in rows], rows[0][1].spellings if rows else {}
    known = set(map(plain_name, dismissed))
    needs_more = _prompts_leave_the_answer_open(items)
    doubtful = [
        name
        for name, cells in unseen.items()
        if not (_is_under(name, known) or _is_harmless(name, spellings.get(name, name), cells, needs_more))
    ]
    if not doubtful:
        return
    first = doubtful[0]
    is_simple = len(doubtful) <= _LISTED and all(re.fullmatch(r"[a-z][\w.]*", name, re.ASCII) for name in doubtful)
    ignoring = f"[{','.join(doubtful)}]" if is_simple else "true"
    naming = f"name it in task.template, as in task.template=\"'{{{first}}} {{problem}}'\""
    raise UsageError(
        f"{table}: the model would not see the column(s) {', '.join(map(repr, doubtful[:_LISTED]))}, where {first!r} "
        f"holds {str(unseen[first][0])[:60]!r}. {'Rows with the same prompt have different answers. ' * needs_more}"
        f"If a column is no part of the problem, set task.ignore_columns={ignoring}. "
        f"If it is, {'put it in the messages' if _are_finished(items) else naming}."
    )


def _is_harmless(name: str, spelling: str, cells: list[Any], needs_more: bool) -> bool:
    words = [{word, word.removesuffix("s")} for word in _words(spelling)] or [set()]
    values = set(map(str, cells))
    if words[-1] & (_IDS - {"number", "no"} if needs_more else _IDS):
        return True
    if needs_more:  # then even a number or a label may be what is missing
        return len(values) == 1
    every = set().union(*words)
    if words[-1] & _LABELS or (every & _SOLUTIONS and not every & _OFFERED) or _is_under(name, _ABOUT_THE_ROW):
        return True
    is_label = len(values) <= len(cells) / 3 and all(len(value.split()) <= _WORDS_OF_A_LABEL for value in values)
    return is_label or all(map(_ID.fullmatch, values)) or not any(map(_is_text, cells))


def _words(spelling: str) -> list[str]:
    """Of a column's name, as far as they say what it holds: `SourceName` and `Source (main)` are both a source."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|\(.*\)", " ", spelling).lower()
    return re.findall("[a-z]+", re.sub(r"(?<=.)(?:name|title|(?<=label.)text)\W*$", "", apart))


def _prompts_leave_the_answer_open(items: Sequence[Item]) -> bool:
    answers = defaultdict(set)
    for item in items:
        answers[item.text].add(item.answer)
    return sum(len(answers[item.text]) > 1 for item in items) > len(items) / 2


def _are_finished(items: Sequence[Item]) -> bool:
    return not any(isinstance(item.prompt, str) and not has_turn_markers(item.prompt) for item in items)


def _is_under(name: str, columns: Collection[str]) -> bool:
    return name in columns or ("." in name and _is_under(name.rpartition(".")[0], columns))


def _shows(item: Item, cell: Any) -> bool:
    """Whether the prompt has this text already. A single word or number may stand there by chance."""
    if isinstance(cell, list) and all(isinstance(turn, Mapping) and "content" in turn for turn in cell):
        return all(_shows(item, turn["content"]) for turn in cell)
    if not isinstance(cell, str) or " " not in cell.strip():
        return False
    return " ".join(fold(cell).split()) in " ".join(fold(item.shown).split())


def _is_text(cell: Any) -> bool:
    waiting = [nested(cell)]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list | tuple | Mapping):
            waiting += part.values() if isinstance(part, Mapping) else part
        elif isinstance(part, str) and not _NUMBER.fullmatch(part.strip()):
            return True
    return False
