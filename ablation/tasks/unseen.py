"""Finds the columns that the model does not see, and asks about those that may be a part of the problem."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ablation.errors import UsageError
from ablation.tasks.cells import is_blank, nested, plain_name
from ablation.tasks.items import Item, fold

# By the last word of a column's name.
_IDS = {"id", "uid", "uuid", "guid", "qid", "idx", "index", "key", "no", "hash", "url", "link", "path", "file"}
_LABELS = {
    *("label", "tag", "topic", "subtopic", "subject", "category", "categories", "subcategory", "type", "kind", "class"),
    *("domain", "field", "subfield", "area", "skill", "ability", "level", "difficulty", "grade", "split", "subset"),
    *("source", "origin", "dataset", "author", "contest", "competition", "exam", "chapter", "year", "date", "license"),
    *("language", "lang", "status", "version", "keyword", "remark", "comment", "reviewer"),
}
# By any word of it: the answer once more, or the way to it.
_SOLUTIONS = {
    *("answer", "solution", "explanation", "rationale", "reasoning", "working", "worked", "step", "cot", "thought"),
    *("derivation", "generation", "response", "completion", "output", "truth", "gold", "equation", "formula"),
    *("messages", "conversations"),
}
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
    unseen: dict[str, list[Any]], items: Sequence[Item], dismissed: Collection[str], table: str
) -> None:
    known = set(map(plain_name, dismissed))
    needs_more = _prompts_leave_the_answer_open(items)
    doubtful = [
        name for name, cells in unseen.items() if not (_is_under(name, known) or _is_harmless(name, cells, needs_more))
    ]
    if not doubtful:
        return
    first = doubtful[0]
    is_simple = len(doubtful) <= _LISTED and all(re.fullmatch(r"[a-z][\w.]*", name, re.ASCII) for name in doubtful)
    ignoring = f"[{','.join(doubtful)}]" if is_simple else "true"
    raise UsageError(
        f"{table}: the model would not see the column(s) {', '.join(map(repr, doubtful[:_LISTED]))}, where {first!r} "
        f"holds {str(unseen[first][0])[:60]!r}. {'Rows with the same prompt have different answers. ' * needs_more}"
        f"If a column is no part of the problem, set task.ignore_columns={ignoring}. "
        f"If it is, name it in task.template, as in task.template=\"'{{{first}}} {{problem}}'\"."
    )


def _is_harmless(name: str, cells: list[Any], needs_more: bool) -> bool:
    words = [{word, word.removesuffix("s")} for word in re.findall("[a-z]+", name)] or [set()]
    values = set(map(str, cells))
    if words[-1] & _IDS:
        return True
    if needs_more:  # then even a number or a label may be what is missing
        return len(values) == 1
    if words[-1] & _LABELS or any(word & _SOLUTIONS for word in words) or _is_under(name, _ABOUT_THE_ROW):
        return True
    is_label = len(values) <= len(cells) / 3 and all(len(value.split()) <= _WORDS_OF_A_LABEL for value in values)
    return is_label or all(map(_ID.fullmatch, values)) or not any(map(_is_text, cells))


def _prompts_leave_the_answer_open(items: Sequence[Item]) -> bool:
    answers = defaultdict(set)
    for item in items:
        answers[item.text].add(item.answer)
    return sum(len(answers[item.text]) > 1 for item in items) > len(items) / 2


def _is_under(name: str, columns: Collection[str]) -> bool:
    return name in columns or ("." in name and _is_under(name.rpartition(".")[0], columns))


def _shows(item: Item, cell: Any) -> bool:
    """Whether the prompt has this text already. A single word or number may stand there by chance."""
    if not isinstance(cell, str) or " " not in cell.strip():
        return False
    shown = item.text if isinstance(item.prompt, str) else " ".join(turn.content for turn in item.prompt)
    return " ".join(fold(cell).split()) in " ".join(fold(shown).split())


def _is_text(cell: Any) -> bool:
    waiting = [nested(cell)]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list | tuple | Mapping):
            waiting += part.values() if isinstance(part, Mapping) else part
        elif isinstance(part, str) and not _NUMBER.fullmatch(part.strip()):
            return True
    return False
