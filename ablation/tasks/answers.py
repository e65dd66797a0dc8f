"""Reads the cell that holds a reference: one answer or several, and numbers as spreadsheets write them."""

import re
from dataclasses import replace
from typing import Any

from ablation.errors import UsageError, require
from ablation.tasks.cells import cell_text, is_blank, nested, shown_text
from ablation.tasks.formats.table import Table
from ablation.tasks.items import Item, listing
from ablation.tasks.reading import Reading

MAX_ACCEPTED = 256

_SEPARATED = re.compile(r"[-+\N{MINUS SIGN}]?[$€£]?\d[\d\s']*[.,][\d.,]*\d(?:[eE][-+]?\d+)?\s?[%€]?")
_GROUPED = {
    ".": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[,\s']\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?\D*"),
    ",": re.compile(r"\D*(?:[1-9]\d{0,2}(?:[.\s']\d{3})+|\d+)(?:,\d+)?(?:[eE][-+]?\d+)?\D*"),
}
_FLOAT_ZERO = re.compile(r"-?\d+\.0")
_NO_INTERVAL = re.compile(r"""\[\s*["']|[^,]*$""")  # its elements have quotes, or no comma between them
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?([eE])([-+]\d{2,3})")
_IN_A_PROMPT = re.compile(r"(?<![\w.,])\d[.,]\d{1,20}E\+\d\d\b")
# Fifteen digits and then zeros, or decimals that fill a cell.
_CUT_SHORT = re.compile(r"-?[1-9]\d{12}(?!00)\d\d0+|-?(?=[\d.]{11})\d+\.\d{6,}")
_WHICH = (
    "Set task.answer_lists=accepted if any one element is right, or task.answer_lists=whole if each list is one "
    "interval or tuple."
)


def read_answer(cell: Any, reading: Reading) -> tuple[list[str], str]:
    """The accepted answers, of which there is one at least, and a warning or a blank."""
    meaning, note = reading.task.answer_lists, ""
    if isinstance(cell, str) and "[" not in cell[:4]:
        return [cell_text(cell, "answer")], note
    listed = nested(cell)
    if isinstance(cell, str) and meaning != "accepted":
        if not (isinstance(listed, list) and _NO_INTERVAL.match(cell.strip())):
            listed = cell  # [2, 5] is how an interval is written
        elif not reading.compares_values:
            listed, note = cell, "" if meaning else f"the answer spells out a list, and is read as one text. {_WHICH}"
        elif meaning is None and len(listed) > 1:
            raise UsageError(f"the answer {cell[:60]!r} could be a list of accepted answers, or one answer. {_WHICH}")
    if not isinstance(listed, list | tuple):
        return [cell_text(cell, "answer")], note
    if meaning == "whole" and len(listed) > 1:
        return [shown_text(listed, "answer")], note
    answers = list(dict.fromkeys(cell_text(each, "answer") for each in listed if not is_blank(each)))
    if len(answers) > MAX_ACCEPTED:
        raise ValueError(f"it has {len(answers):,} accepted answers, and the limit is {MAX_ACCEPTED}")
    if len(answers) > 1 and meaning is None:
        note = f"the answer is a list, and each of its elements is accepted. {_WHICH}"
    return answers or [""], note


def without_float_zero(items: list[Item]) -> list[Item]:
    """A whole number that went through a column of floats is 5.0 in a CSV file, and 5 in every other format."""

    def whole(item: Item) -> Item:
        cells = {"answer": item.answer, "difficulty": item.difficulty}
        changed: dict[str, Any] = {name: cell[:-2] for name, cell in cells.items() if _FLOAT_ZERO.fullmatch(cell)}
        return replace(item, **changed) if changed else item

    return list(map(whole, items))


def warn_of_rounding(items: list[Item], table: Table) -> None:
    """The verifier compares exactly, so the true value of such a row would score as wrong."""
    rounded = [
        f"{item.source}: {cell}"
        for item in items
        for cell in (item.answer, *item.also_accepted, *(_IN_A_PROMPT.findall(item.text) if "E+" in item.text else ()))
        if len(cell) > 4 and _looks_rounded(cell)
    ]
    if rounded:
        table.warnings.append(
            f"{len(rounded):,} number(s) look rounded, as a spreadsheet shows a long one. If so, the true answer "
            f"will score as wrong: format the column as text, and fill it again from the source:{listing(rounded)}"
        )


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
