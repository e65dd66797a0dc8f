"""Reads the many spellings of a plain number, exactly and without a LaTeX parser."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

MAX_ANSWER_LENGTH = 1000

_SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}\N{HYPHEN}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\N{FIGURE SPACE}", r"\,")
    | dict.fromkeys("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{LEFT-TO-RIGHT MARK}", "")
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "\N{MIDDLE DOT}": r"\cdot ", "\N{DIVISION SIGN}": "/"}
    | {"\N{FRACTION SLASH}": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"∈": r"\in ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\N{UNION}": r"\cup "}
)
_SMALL_DIGITS = re.compile("([⁰¹²³⁴-⁹⁻]+)|([₀-₉]+)|[¼-¾⅐-⅞]")
_ROOT = re.compile(r"√\s*(\d+(?:\.\d+)?|[a-z]|\([^()]*\))")
_CODE_POWER = re.compile(r"(?<=[\da-z)])(?<![a-z]{2})\*\*(\d++)(?![.,]\d|[^*]{0,20}(?<=\w)\*\*(?!\d))")
_BRACKETED_DIGITS = re.compile(r"\(([\dA-F]+)\)(?=_\{?\d)")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,;:! ]|['\N{RIGHT SINGLE QUOTATION MARK}])(?=\d{3}(?!\d))")

_SPACING = re.compile(r"(?<!\\)\\[,;:! ]|\\q?quad|~|\\(?:displaystyle|left|right)(?![a-zA-Z])")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|bm)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]]|\^\s*\{?\\circ\}?|°(?:\s?[CF]\b)?|\\degree|`")
_TH = r"\s?(?:st|nd|rd|th)\s?"
_ORDINAL = re.compile(
    rf"(?<=\d)\s?(?:\^|\\textsuperscript)\s?(\{{)?(?:\\rm)?(?:\\[a-z]{{4,10}}\s?\{{{_TH}\}}|{_TH})(?(1)\}})"
)
_IDLE_POINT = re.compile(r"(?<=\d)\.(?=\s?[/*)}\]^]|[eE][-+]?\d|[-+,]|\s?\\(?:times|cdot|pi|sqrt)| [-+] | ?[a-z]$)")
_BRACKETED_UNIT = re.compile(
    r"(?P<space> ?)(?:\\(?:text|mathrm|mbox) ?\{ ?(?=[(\[]))?"
    r"[(\[](?P<unit>(?:[^\W\d_]|[ /.'%{}\\-]|\^\{?-?[123]|(?<=m)[23])*)[)\]] ?\}?$"
)

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ ]\d{3})+)|\d+)(?:\.\d+)?|\.\d+)"
_VALUE = re.compile(
    rf"""(?P<sign>[-+])?\s*(?:
        (?:(?P<whole>\d+)\s*)?\\[dtc]?frac\s*(?:
            \{{\s*(?P<top>-?{_DECIMAL})\s*\}}\s*\{{\s*(?P<bottom>-?{_DECIMAL})\s*\}} | (?P<top1>\d)(?P<bottom1>\d))
      | (?:(?P<whole2>\d+)\s+(?=\d+/))?(?P<top2>{_DECIMAL})\s*/\s*(?P<bottom2>-?{_DECIMAL})
      | (?P<decimal>{_DECIMAL})(?:
            [eE](?P<power>[-+]?\d{{1,3}})
          | \s*(?:\\times|\\cdot|[x*])\s*10\s*\^\s*(?:\{{\s*(?P<power2>[-+]?\d{{1,3}})\s*\}}|(?P<power3>-?\d{{1,3}})))?
    )(?P<rest>.*)""",
    re.VERBOSE | re.DOTALL,
)
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_PERCENT = re.compile(r"\s*(?:\\?%|per ?cent\b)")
_UNIT_WORDS = re.compile(r"(?:[\s/.-]|[^\W\d_]|\^\{?-?[123]\}?)*")
_SHORT_UNITS = "m km cm mm nm g kg mg s ms l ml h hr ft in yd mi lb oz sq kw kj hz pa of a an st nd rd th"
_CAPITAL_UNITS = "N J V W K"
# Words that change the value before them, or offer another.
_NEVER_A_UNIT = "not maybe perhaps least most squared cubed factorial sqrt sin cos tan log"
_NOT_A_UNIT = (
    f"{_NEVER_A_UNIT} and plus minus times over point root exp abc xyz half halves third thirds fourth fourths fifth "
    "fifths tenth tenths hundredth hundredths one two three four five six seven eight nine ten"
).split()
_NOT_IN_BRACKETS = f"{_NEVER_A_UNIT} or no wrong incorrect possibly".split()
_PLAIN_UNIT = re.compile(r"(?:(?<=[\d}])|(?<=\\pi)) (?:[kcm]m|kg|ft|mph|sq ft)(?:\^\{?[23]\}?)?$")


class Number(NamedTuple):
    value: Fraction
    percent: bool = False

    def matches(self, other: "Number") -> bool:
        """Beside a bare number, 25% is 25 as well as 0.25: data sets write the reference both ways."""
        if self.value == other.value:
            return True
        marked, bare = (self, other) if self.percent else (other, self)
        return marked.percent and not bare.percent and marked.value == bare.value * 100


def to_latex(text: str) -> str:
    """Unicode maths as LaTeX, with digits grouped by commas. NFKC would not do: it turns 2² into 22."""
    if not text.isascii():
        text = _SMALL_DIGITS.sub(_at_full_size, text)
        text = _ROOT.sub(r"\\sqrt{\1}", text).translate(_SYMBOLS)
    if "**" in text:
        text = _CODE_POWER.sub(r"^{\1}", text)
    if ")_" in text:
        text = _BRACKETED_DIGITS.sub(r"\1", text)
    return _GROUP_SEPARATOR.sub(",", text)


def _at_full_size(found: re.Match[str]) -> str:
    digits = unicodedata.normalize("NFKC", found[0])
    return f"^{{{digits}}}" if found[1] else f"_{{{digits}}}" if found[2] else f" {digits}"


def undress(text: str) -> str:
    """An answer without what does not bear on its value: spacing, currency, degrees, emphasis, a full stop."""
    text = _DECORATION.sub("", _SPACING.sub(" ", to_latex(text)))
    if "." in text or "^" in text or "script" in text:
        text = _IDLE_POINT.sub("", _ORDINAL.sub("", text))
    return " ".join(text.split()).strip("*_ ").rstrip(".,;*_ ")


def without_fonts(text: str) -> str:
    r"""`\text{km}` as `km`."""
    return " ".join(_FONT.sub(r" \1", _FONT.sub(r" \1", text)).split())


def without_unit(text: str) -> str:
    r"""An expression without a closing `\text{ cm}^2`, `(metres)` or `cm`."""
    text = without_bracketed_unit(text)
    if found := re.search(_FONT.pattern + r"(?:\^\{?[23]\}?)?$", text):
        return text[: found.start()] if found.start() and _is_unit(f" {found[1]}") else text
    plain = _PLAIN_UNIT.search(text)
    return text[: plain.start()] if plain else text


def without_bracketed_unit(text: str) -> str:
    """`23 (pencils)` as `23`. The brackets of `2(x)`, `2 (ab)` and `5 (or more)` hold a part of the value."""
    found = _BRACKETED_UNIT.search(text) if text.endswith((")", "]", "}")) else None
    if not found or not re.search(r"(?:[\d}%]|\\pi)$", text[: found.start()]):
        return text
    unit = without_fonts(found["unit"])
    words = re.findall(r"[^\W\d_]+", unit)
    is_argument = re.search(r"(?:log|sin|cos|tan)[\^_]\{?\w+\}?$", text[: found.start()])
    if is_argument or "\\" in unit.replace("\\%", ""):
        return text
    is_named = any(len(word) > 2 and word not in ("abc", "xyz") for word in words)
    is_symbol = all(map(_is_short_unit, words)) and bool(found["space"] or len(unit) > 1)
    is_unit = (is_named or is_symbol) and not any(word.lower() in _NOT_IN_BRACKETS for word in words)
    if not is_unit or (not is_named and re.search("[ ]-|-[ a-z]", unit)):
        return text
    return text[: found.start()] + ("%" if unit.strip("\\ ") in ("%", "percent") else "")


def read_number(text: str) -> Number | None:
    """The value of an answer that is one number, perhaps with a unit; None for anything else."""
    if len(text) > MAX_ANSWER_LENGTH:
        return None
    if text.isdecimal():
        return Number(Fraction(int(text)))
    found = _VALUE.fullmatch(without_fonts(without_bracketed_unit(undress(text))).rstrip("."))
    if not found or (value := _magnitude(found)) is None:
        return None
    rest = found["rest"]
    if percent := _PERCENT.match(rest):
        rest = rest[percent.end() :]
    if not _is_unit(rest):
        return None
    for word in rest.lower().split():
        value *= SCALES.get(word, 1)
    return Number(-value if found["sign"] == "-" else value, bool(percent))


def read_answer(text: str) -> Number | None:
    """As `read_number`, where a number is expected: there `12m^2` is an area, though as a reference it is algebra."""
    if number := read_number(text):
        return number
    value, _, power = undress(text).rpartition("m^")
    return read_number(f"{value} m") if power in ("2", "3", "{2}", "{3}") else None


def _magnitude(found: re.Match[str]) -> Fraction | None:
    def part(*names: str) -> Fraction:
        digits = next(filter(None, map(found.group, names)), "0")
        return Fraction(digits.replace(",", "").replace(" ", ""))

    if found["decimal"]:
        power = found["power"] or found["power2"] or found["power3"]
        return part("decimal") * Fraction(10) ** int(power) if power else part("decimal")
    bottom = part("bottom", "bottom1", "bottom2")
    return part("whole", "whole2") + part("top", "top1", "top2") / bottom if bottom else None


def _is_short_unit(word: str) -> bool:
    return word.lower() in _SHORT_UNITS.split() or word in _CAPITAL_UNITS.split()


def _is_unit(text: str) -> bool:
    """Short words are units only if they are known ones: `2x`, `3i` and `2 pi` are not 2 or 3."""
    if text in ("", " times"):
        return True
    words = re.findall(r"[^\W\d_]+", text)
    if words == ["a"] or not _UNIT_WORDS.fullmatch(text) or re.match(r"\s*[\^/-]|[a-zA-Z](?![a-zA-Z])", text):
        return False
    return all(_is_short_unit(word) or (len(word) > 2 and word.lower() not in _NOT_A_UNIT) for word in words)
