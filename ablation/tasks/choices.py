"""Finds the choices of a multiple-choice problem, and letters them."""

import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from ablation.tasks.cells import cell_text, is_blank, nested
from ablation.tasks.items import Choice, fold

_TOGETHER = ("choices", "options", "answer_choices", "answer_options", "endings")
_LEAD = re.compile(r"(?:[\w ]{1,20}:\s*)?")  # such as "Options:"
_APART = ("{}", "option_{}", "option{}", "choice_{}", "choice{}", "answer_{}", "op{}")


def choice_columns(names: Collection[str], answers: Sequence[Any]) -> tuple[str, ...]:
    """One column that holds them all, or one for each: A, B, C or option_1, option_2."""
    for name in _TOGETHER:
        if name in names:
            return (name,)
    for form in _APART:
        numbered = () if form == "answer_{}" else (range(len(LETTERS)), range(1, len(LETTERS) + 1))
        for labels in (LETTERS.lower(), *numbered):
            wanted = [form.format(label) for label in labels]
            count = next((index for index, name in enumerate(wanted) if name not in names), len(wanted))
            if count >= 2 and (form != "{}" or _are_labels(answers, count)):
                return tuple(wanted[:count])
    return ()


def _are_labels(answers: Sequence[Any], count: int) -> bool:
    """Columns called a and b may as well hold the terms of a sum."""
    letter = rf"\(?[A-{LETTERS[count - 1]}](?: ?[).:].*)?"
    label = re.compile(letter + (rf"|[0-{min(count, 9)}]" if count > 3 else ""), re.IGNORECASE | re.DOTALL)
    return sum(bool(label.fullmatch(str(answer).strip())) for answer in answers) > len(answers) / 2


def read_choices(cells: Sequence[Any]) -> tuple[tuple[Choice, ...], str]:
    """The choices in a row's cells, and how a prompt shows them. There are none unless there are two."""
    given = nested(cells[0]) if len(cells) == 1 else list(cells)
    if isinstance(given, str):
        found = _split_at_letters(text := cell_text(given, "list of choices"))
        return found, text if found else ""
    choices = _listed(given)
    while choices and not choices[-1].text:  # rows of a table have as many cells as the longest
        choices.pop()
    if len(choices) > len(LETTERS):
        raise ValueError(f"it has {len(choices)} choices, and there are letters for {len(LETTERS)}")
    if len(choices) < 2:
        return (), ""
    if not all(each.text for each in choices):
        raise ValueError("one of its choices is blank")
    marks = [re.match(_mark(letter), each.text, re.IGNORECASE) for letter, each in zip(LETTERS, choices, strict=False)]
    if all(marks):  # they are lettered already
        choices = [
            Choice(each.label, each.text[mark.end() :]) for each, mark in zip(choices, marks, strict=True) if mark
        ]
    return tuple(choices), "\n".join(f"{letter}) {each.text}" for letter, each in zip(LETTERS, choices, strict=False))


def shows_choices(question: str, choices: Sequence[Choice]) -> bool:
    """Whether it already offers each under its letter."""
    own = _split_at_letters(question, anywhere=True)
    pairs = zip(own, choices, strict=False)
    return len(own) >= len(choices) and all(fold(shown.text).startswith(fold(given.text)) for shown, given in pairs)


def numbers_choices(question: str, choices: Sequence[Choice]) -> bool:
    """Whether it offers each under a number, and so asks for an answer in the data's own form."""
    before = (question.rpartition(each.text) for each in choices)
    return all(found and re.search(r"(?<![\w.])\(?\d\d?[).:]\s+$", start[-12:]) for start, found, _ in before)


def _mark(letter: str) -> str:
    return rf"(?:\({letter}\)|{letter} ?[):]|{letter}\.(?![a-z]\.))\s*"


def _split_at_letters(text: str, anywhere: bool = False) -> tuple[Choice, ...]:
    """Such as "A) 17 B) 18" or "a ) 38 , b ) 27"."""
    marks: list[re.Match[str]] = []
    for letter in LETTERS:
        mark = re.compile(rf"(?<![^\s,;|{{]){_mark(letter)}", re.IGNORECASE).search(
            text, marks[-1].end() if marks else 0
        )
        if not mark:
            break
        marks.append(mark)
    if len(marks) < 2 or not (anywhere or _LEAD.fullmatch(text, 0, marks[0].start())):
        return ()
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return tuple(Choice("", text[mark.end() : end].strip(" \t\n,;|")) for mark, end in zip(marks, ends, strict=True))


def _listed(given: Any) -> list[Choice]:
    pairs: list[tuple[Any, Any]] = []
    if isinstance(given, Mapping) and isinstance(given.get("text"), list):
        labels = given.get("label") or given.get("labels")
        is_labelled = isinstance(labels, list) and len(labels) == len(given["text"])
        pairs = [(labels[at] if labels and is_labelled else None, text) for at, text in enumerate(given["text"])]
    elif isinstance(given, Mapping) and all(len(str(label)) <= 2 for label in given):
        in_order = sorted(given.items(), key=lambda pair: str(pair[0]).rjust(2))
        pairs = [(label, text) for label, text in in_order if not is_blank(text)]
    elif isinstance(given, list | tuple):
        pairs = [
            (each.get("label", each.get("key")), each.get("text", each.get("value")))
            if isinstance(each, Mapping)
            else (None, each)
            for each in given
        ]
    return [Choice(cell_text(label, "choice's label"), cell_text(text, "choice")) for label, text in pairs]
