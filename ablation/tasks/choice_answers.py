"""Works out which choice each answer names. One reading holds for a whole table, since 1 could mean A, B or "1"."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from string import ascii_uppercase as LETTERS

from ablation.errors import UsageError
from ablation.tasks.formats.table import Table
from ablation.tasks.items import Item, fold, listing

_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?")
_LETTER = re.compile(r"\W*[A-Za-z]\W*")
_BARE_LABEL = re.compile(r"(?:option |choice )?\(?(\w{1,2}?) ?[).:]?", re.IGNORECASE)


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
    if all(map(_NUMBER.fullmatch, texts)):
        return len(set(map(Decimal, texts))) == len(texts)
    values = {tuple(re.findall(r"-?[\d.]*\d", text)) or fold(text) for text in texts}
    return are_answers and len(values) == len(texts) and not any(map(_LETTER.fullmatch, texts))
