"""Reads the names and the cells of a record, whichever format they were saved in."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from ablation.tasks.formats.text import DECODER

MAX_NESTED_CELL = 1 << 20  # characters; a longer list or mapping in a cell is only text
MAX_FIELD_DEPTH = 32  # a mapping below that is one cell

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MAPPING_IN_A_CELL = re.compile(r"""\{\s*["'][^"'\n]{1,80}["']\s*:""")
_PYTHON_PIECE = re.compile(
    r"""(?P<text>'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")|(?P<array>array\(|,\s*dtype=[\w<']+\))|[\w.+-]+|\S"""
)


@lru_cache(maxsize=1024)
def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip("\ufeff\u200b# \t\n").casefold())


class Cells(dict[str, Any]):
    """A record by plain names. A mapping is there whole, and each of its fields as `outer.inner`, to any depth."""

    def __init__(self, record: Mapping[Any, Any], named: Collection[str] = ()) -> None:
        """Of columns with one plain name, the one that the user has `named` in its own spelling is kept."""
        self.rivals: dict[str, tuple[str, str]] = {}  # those that nothing chooses between
        self._named, self.spellings = named, dict[str, str]()
        self._add(record, "", "")

    def _add(self, record: Mapping[Any, Any], outer: str, outer_spelling: str) -> None:
        for key, cell in record.items():
            name, spelling = outer + plain_name(key), outer_spelling + str(key)
            if name in self and not self._replaces(name, spelling, cell):
                continue
            self[name], self.spellings[name] = cell, spelling
            if isinstance(cell, str):
                if not (cell.startswith("{") and _MAPPING_IN_A_CELL.match(cell)):
                    continue
                cell = nested(cell)
            if isinstance(cell, Mapping) and outer.count(".") < MAX_FIELD_DEPTH:
                self._add(cell, f"{name}.", f"{spelling}.")

    def _replaces(self, name: str, spelling: str, cell: Any) -> bool:
        first = self.spellings[name]
        if (first in self._named) != (spelling in self._named):
            return spelling in self._named
        if not (is_blank(cell) or is_blank(self[name]) or str(cell).strip() == str(self[name]).strip()):
            self.rivals[name] = first, spelling
        return not is_blank(cell)


def nested(cell: Any) -> Any:
    """The list or mapping that a CSV cell spells out, as JSON or as pandas prints it. Anything else stays as it is."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    text = cell.strip()
    if text[:1] + text[-1:] in ("[]", "{}") and len(text) <= MAX_NESTED_CELL:
        for parse in DECODER.decode, _python_literal:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return cell


def _python_literal(text: str) -> Any:
    """NumPy prints no commas, and Python would join ['1' '2'] into ['12']."""
    pieces = [""]
    for piece in (found[0] for found in _PYTHON_PIECE.finditer(text) if not found["array"]):
        if piece in ("'", '"'):
            raise ValueError("a quote is never closed")
        if pieces[-1] not in ("", "[", "{", "(", ",", ":") and piece not in ("]", "}", ")", ",", ":"):
            pieces.append(",")
        pieces.append(piece)
    with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
        return ast.literal_eval("".join(pieces))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)  # as pandas marks an empty cell
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def cell_text(value: Any, role: str, strip: bool = True) -> str:
    """ValueError says why a cell is no text."""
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
        value = value.replace("\r\n", "\n")
        return value.strip() if strip else value
    if is_blank(value):
        return ""
    if isinstance(value, Real | Decimal):
        return str(value).lower().removesuffix(".0")
    raise ValueError(f"the {role} must be text or a number, not a {type(value).__name__}")


def shown_text(value: Any, role: str) -> str:
    """Any cell as a prompt shows it. A list reads the same from JSON as from a CSV file."""
    value = nested(value)
    try:
        return _spelt_out(value, role)
    except RecursionError as error:
        raise ValueError(f"the {role} is nested too deeply") from error


def _spelt_out(value: Any, role: str) -> str:
    if isinstance(value, list | tuple) and value:
        return f"[{', '.join(_spelt_out(each, role) for each in value)}]"
    if isinstance(value, Mapping) and value:
        return f"{{{', '.join(f'{name}: {_spelt_out(each, role)}' for name, each in value.items())}}}"
    return cell_text(value if is_blank(value) or isinstance(value, Real | Decimal) else str(value), role)
