"""Multiple choice: finds a problem's choices, letters them, and works out which one each answer names."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from ablation.errors import UsageError
from ablation.tasks.cells import cell_text, is_blank, nested
from ablation.tasks.formats.table import Table
from ablation.tasks.items import Choice, Item, fold, listing

_TOGETHER = ("choices", "options", "answer_choices", "answer_options", "endings")
_LEAD = re.compile(r"(?:[\w ]{1,20}:\s*)?")  # such as "Options:"
_APART = ("{}", "option_{}", "option{}", "choice_{}", "choice{}", "answer_{}", "op{}")

_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?")
_LETTER = re.compile(r"\W*[A-Za-z]\W*")
_BARE_LABEL = re.compile(r"(?:option |choice )?\(?(\w{1,2}?) ?[).:]?", re.IGNORECASE)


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


def _by_letter(item: Item) -> int | None:
    """Or by whatever labels the data gave its choices."""
    label = found[1].upper() if (found := _BARE_LABEL.fullmatch(item.answer)) else None
    labels = [each.label.upper() or letter for letter, each in zip(LETTERS, item.choices, strict=False)]
    if label is None and (found := re.match(r"\(?([A-Za-z]) ?[).:]\s*(.+)", item.answer, re.DOTALL)):  # "B) 18"
        index = LETTERS.index(found[1].upper())
        return index if index < len(item.choices) and fold(item.choices[index].text) == fold(found[2]) else None
    return labels.index(label) if label in labels else None


def _by_number(first: int) -> Callable[[Item], int | None]:
    def index(item: Item) -> int | None:
        is_index = re.fullmatch(r"[0-9]{1,2}", item.answer) and 0 <= int(item.answer) - first < len(item.choices)
        return int(item.answer) - first if is_index else None

    return index


def _by_text(item: Item) -> int | None:
    texts = [each.text for each in item.choices]
    if item.answer in texts:
        return texts.index(item.answer)
    return next((index for index, text in enumerate(texts) if fold(text) == fold(item.answer)), None)


_READINGS = {"letter": _by_letter, "from_0": _by_number(0), "from_1": _by_number(1), "text": _by_text}


def letter_answers(parts: Sequence[tuple[Table, list[Item]]], named: str | None) -> None:
    """Make each answer its choice's letter, in place. What one table leaves open, the others may settle."""
    fitting = [_fitting_readings(_each_answer(items), named) for _, items in parts]
    for (table, items), readings in zip(parts, fitting, strict=True):
        if not (offering := _each_answer(items)):
            continue
        if not readings:
            table.warnings.append(
                f"{offering[0].source}: the answers, such as {offering[0].answer[:60]!r}, name none of the choices, "
                "and stay as they are."
            )
            continue
        for others in fitting:
            readings = [name for name in readings if name in others] or readings
        _require_agreement(offering, readings, table)
        kept = []
        for item in items:
            if not item.choices:
                kept.append(item)
            elif (lettered := _lettered(item, readings[0])) is None:
                table.faults.append(f"{item.source}: the answer {item.answer[:60]!r} names none of its choices")
            else:
                kept.append(lettered)
        items[:] = kept


def _each_answer(items: Sequence[Item]) -> list[Item]:
    """Those that offer choices, once for each that its answer names."""
    named = ((item, item.parts or (item.answer, *item.also_accepted)) for item in items if item.choices)
    return [replace(item, answer=answer) for item, answers in named for answer in answers]


def _fitting_readings(items: Sequence[Item], named: str | None) -> list[str]:
    """Those that fit the most rows, if that is over half of them."""
    misses = {name: list(map(reading, items)).count(None) for name, reading in _READINGS.items()}
    best = [name for name in misses if misses[name] == min(misses.values()) < len(items) / 2]
    if best == ["letter"] or not items:
        return best
    return [named] if named else best[:1] if "letter" in best else best


def _require_agreement(items: Sequence[Item], readings: Sequence[str], table: Table) -> None:
    for rival, item in ((rival, item) for rival in readings[1:] for item in items):
        one, other = _READINGS[readings[0]](item), _READINGS[rival](item)
        if one is not None and other is not None and one != other:
            # A row that could not be read may be the one that would have told.
            raise UsageError(
                f"{item.source}: the answer {item.answer!r} could be the choice {LETTERS[one]} or {LETTERS[other]}. "
                f"Set task.choice_answers={readings[0]} for the first, or task.choice_answers={rival} for the second."
                f"{listing(table.faults)}"
            )


def _lettered(item: Item, reading: str) -> Item | None:
    """None if its answer names no choice."""
    answers = _each_answer([item])
    indices = [index for index in map(_READINGS[reading], answers) if index is not None]
    if len(indices) < len(answers):
        return None
    texts = [each.text for each in item.choices]
    first, *also = [LETTERS[index] for index in indices]
    also += [texts[index] for index in indices] if _can_stand_alone(texts, reading == "text") else []
    if len(item.parts) > 1:  # select all that apply
        first, also = ", ".join(LETTERS[index] for index in sorted({*indices})), []
    solution = first if item.solution == item.answer else item.solution
    return replace(item, answer=first, also_accepted=tuple(also), solution=solution)


def _can_stand_alone(texts: Sequence[str], are_answers: bool) -> bool:
    """Whether no choice's text could be taken for another choice. A verifier may ignore units, and reads letters."""
    if all(map(_PLAIN_NUMBER.fullmatch, texts)):
        return len(set(map(Decimal, texts))) == len(texts)
    values = {tuple(re.findall(r"-?[\d.]*\d", text)) or fold(text) for text in texts}
    return are_answers and len(values) == len(texts) and not any(map(_LETTER.fullmatch, texts))
