"""Finds a completion's final answer: after its thinking, what it marks, or else the value that it ends on."""

import re

from ablation_verifiers.announcements import without_headings
from ablation_verifiers.fallback import last_value
from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import MAX_ANSWER_LENGTH
from ablation_verifiers.prose import first_word
from ablation_verifiers.statements import predicate, stated_value, stated_words
from ablation_verifiers.tags import after_thinking


def final_answer(completion: str, *, equation: bool = False) -> str:
    """The maths that `completion` gives as its answer; empty if it gives none.

    Where several answers are offered together, all are returned. With `equation`, one in prose keeps its left side.
    """
    text = after_thinking(completion)
    if mark := find_mark(text):
        return stated_value(mark, equation=equation)
    line = text.strip()
    if len(line) <= MAX_ANSWER_LENGTH and _is_one_formula(line):
        return line
    return last_value(without_headings(text), equation=equation)


def final_words(completion: str) -> list[str]:
    """The readings of an answer that is words or a time of day. Unmarked, it is the whole text or ends it as LaTeX."""
    text = after_thinking(completion)
    mark = find_mark(text, words=True)
    if mark is None:
        return [text, last_value(text[-MAX_ANSWER_LENGTH:])]
    readings = stated_words(mark)
    return readings if mark.is_whole else [*readings, *map(predicate, readings[1:])]


def _is_one_formula(line: str) -> bool:
    r"""Whether the whole completion is LaTeX or algebra, such as `\pi` or `(x + 1)(x - 2)`."""
    return "\n" not in line and "=" not in line and bool(re.match(r"[^ ]*[\\(]|[a-z]\b", line)) and not first_word(line)
