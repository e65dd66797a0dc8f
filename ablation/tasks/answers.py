"""References: reads the cell that holds one answer or several, and has the verifier check each at planning."""

import re
import time
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any

from ablation.errors import UsageError, require
from ablation.tasks.cells import cell_text, is_blank, nested, shown_text
from ablation.tasks.columns import Reading
from ablation.tasks.formats.table import Table
from ablation.tasks.items import Item, TaskData, listing

MAX_ACCEPTED = 256

_SEPARATED = re.compile(r"[-+\N{MINUS SIGN}]?[$€£]?\d[\d\s']*[.,][\d.,]*\d(?:[eE][-+]?\d+)?\s?[%€]?")
_GROUPED = {
    ".": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[,\s']\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?\D*"),
    ",": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[.\s']\d{3})+|\d+)(?:,\d+)?(?:[eE][-+]?\d+)?\D*"),
}
_FLOAT_ZERO = re.compile(r"-?\d+\.0")
_NO_INTERVAL = re.compile(r"""\[\s*["']|[^,]*$""")  # its elements have quotes, or no comma between them
_POSITION = re.compile(r"\d|[A-Za-z]")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?([eE])([-+]\d{2,3})")
_IN_A_PROMPT = re.compile(r"(?<![\w.,])\d[.,]\d{1,20}E\+\d\d\b")
# Fifteen digits and then zeros, or decimals that fill a cell.
_CUT_SHORT = re.compile(r"-?[1-9]\d{12}(?!00)\d\d0+|-?(?=[\d.]{11})\d+\.\d{6,}")
_WHICH = (
    "Set task.answer_lists=accepted if any one element is right, or task.answer_lists=whole if the whole list is the "
    "answer, as a sequence, an interval or all the right choices are."
)
_LISTS_COMPARED = 200

TRAIN_CHECK_SECONDS = 10.0


def read_answer(cell: Any, reading: Reading, has_choices: bool) -> tuple[list[str], tuple[str, ...]]:
    """The accepted answers, of which there is one at least, and the parts of one that is a whole list."""
    meaning = reading.task.answer_lists
    if isinstance(cell, str) and "[" not in cell[:4]:
        return [cell_text(cell, "answer")], ()
    listed = nested(cell)
    if not isinstance(listed, list | tuple):
        return [cell_text(cell, "answer")], ()
    parts = tuple(shown_text(each, "answer") for each in listed) if meaning == "whole" else ()
    if isinstance(cell, str) and meaning != "accepted":
        names_choices = has_choices and all(map(_POSITION.fullmatch, map(str, listed)))
        is_interval = not (_NO_INTERVAL.match(cell.strip()) or names_choices)  # which is written [2, 5]
        if is_interval or (meaning and not reading.compares_values):
            return [cell_text(cell, "answer")], parts
        require(reading.compares_values, f"the answer {cell[:60]!r} spells out a list. {_WHICH}")
    if len(parts) > 1 or (parts and parts[0].startswith("[")):
        return [shown_text(listed, "answer")], parts
    is_flat = not any(isinstance(each, list | tuple) and len(each) > 1 for each in listed)
    require(is_flat or meaning, "the answer is a list of lists. If that is one answer, set task.answer_lists=whole.")
    answers = list(dict.fromkeys(cell_text(each, "answer") for each in listed if not is_blank(each)))
    if len(answers) > MAX_ACCEPTED:
        raise ValueError(f"it has {len(answers):,} accepted answers, and the limit is {MAX_ACCEPTED}")
    return answers or [""], ()


def require_one_reading_of_lists(items: list[Item], reading: Reading) -> None:
    """Only a list that spells one value in several ways, as 1/8 and 0.125 do, is certain to hold accepted answers."""
    lists = [item for item in items if item.also_accepted and not reading.task.answer_lists]
    for item in lists[:1] + Random(0).sample(lists, min(len(lists), _LISTS_COMPARED)):
        if not all(reading.are_equal(item.answer, other) for other in item.also_accepted):
            listed = str([item.answer, *item.also_accepted])[:80]
            raise UsageError(f"{item.source}: the answer is a list, {listed}, which has two readings. {_WHICH}")


def without_float_zero(items: list[Item]) -> list[Item]:
    """A whole number that went through a column of floats is 5.0 in a CSV file, and 5 in every other format."""

    def whole(item: Item) -> Item:
        cells = {"answer": item.answer, "difficulty": item.difficulty}
        changed: dict[str, Any] = {name: cell[:-2] for name, cell in cells.items() if _FLOAT_ZERO.fullmatch(cell)}
        return replace(item, **changed) if changed else item

    return list(map(whole, items))


def without_rounded(items: list[Item], table: Table) -> list[Item]:
    """The verifier compares exactly, so the true value of such a row would score as wrong."""
    kept = []
    for item in items:
        numbers = item.answer, *item.also_accepted, *(_IN_A_PROMPT.findall(item.text) if "E+" in item.text else ())
        if rounded := next((number for number in numbers if len(number) > 4 and _looks_rounded(number)), None):
            table.faults.append(
                f"{item.source}: {rounded} looks rounded, as a spreadsheet shows a long number. Format the column as "
                "text and fill it again, or set task.exact_numbers=true if such numbers are meant as written"
            )
        else:
            kept.append(item)
    return kept


def _looks_rounded(number: str) -> bool:
    if found := _SCIENTIFIC.fullmatch(number):
        decimals, letter, power = len(found[1] or ""), found[2], int(found[3])
        # People and programs write 6.02e+23 too. A spreadsheet's E is a capital, and a float shows all its digits.
        if power < 0:
            return letter == "E" and decimals >= 5
        return decimals < power and (letter == "E" or decimals >= 5)
    return bool(_CUT_SHORT.fullmatch(number))


def with_decimal_points(items: list[Item], table: Table, decimal: str | None) -> list[Item]:
    """Spreadsheets that separate cells with semicolons write two and a half as 2,5, and a thousand as 1.000."""
    numbers = [item for item in items if _SEPARATED.fullmatch(item.answer)]
    fitting = [mark for mark, form in _GROUPED.items() if all(form.fullmatch(item.answer) for item in numbers)]
    if numbers and decimal is None and table.delimiter == ";":
        require(
            len(fitting) == 1,
            f"{numbers[0].source}: the answers of this file, such as {numbers[0].answer!r}, do not show whether the "
            "point or the comma marks decimals. Set task.decimal=point or task.decimal=comma.",
        )
        decimal = "comma" if fitting == [","] else "point"
    elif decimal is None and fitting == [","]:
        example = next(item for item in numbers if not _GROUPED["."].fullmatch(item.answer))
        raise UsageError(
            f"{example.source}: the answer {example.answer!r} could be one number with a decimal comma, or a list. "
            "Set task.decimal=comma for the first, or task.decimal=point for the second."
        )
    if decimal != "comma":
        return items
    return [
        replace(item, answer=re.sub(r"[.\s']", "", item.answer).replace(",", "."))
        if _SEPARATED.fullmatch(item.answer) and _GROUPED[","].fullmatch(item.answer)
        else item
        for item in items
    ]


def read_references(data: TaskData, verifier: Any, thorough: bool) -> None:
    """Reduce worked solutions to their final answers, and move the items that have none to `data.faults`.

    Parsing LaTeX takes milliseconds an answer. Unless `thorough`, it stops after a while in the training split.
    """
    read = getattr(verifier, "read_reference", str)
    check = cache(getattr(verifier, "check_reference", bool))
    checking, unchecked = 0.0, 0
    unreadable: list[str] = []
    for split, items in data.splits.items():
        kept: list[Item] = []
        for item in items:
            is_checked = split != "train" or thorough or checking <= TRAIN_CHECK_SECONDS
            unchecked += not is_checked
            given, readable, faults = [item.answer, *item.also_accepted], [], []
            for answer in given:
                try:
                    answer = read(answer)
                    if is_checked:
                        started = time.perf_counter()
                        check(answer)
                        checking += time.perf_counter() - started
                    readable.append(answer)
                except ValueError as error:
                    faults.append(f"{item.source or repr(item.text)}: the answer {error}")
            if not readable:
                data.faults.append(faults[0])
                continue
            unreadable += [] if item.choices else faults  # a choice's letter is enough
            kept.append(
                item if readable == given else replace(item, answer=readable[0], also_accepted=tuple(readable[1:]))
            )
        data.splits[split] = kept
    if unreadable:
        data.warnings.append(
            f"Left out {len(unreadable):,} accepted answer(s) of problems that have others:{listing(unreadable)}"
        )
    if unchecked:
        data.warnings.append(
            f"To keep planning short, the last {unchecked:,} training answers were checked for form but not parsed. "
            "A run counts an unreadable one as a verifier error."
        )
