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
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_ROOT = re.compile(r"√\s*(\d+(?:\.\d+)?|[a-z]|\([^()]*\))")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,;:! ]|['\N{RIGHT SINGLE QUOTATION MARK}])(?=\d{3}(?!\d))")

_SPACING = re.compile(r"(?<!\\)\\[,;:! ]|\\q?quad|~|\\(?:displaystyle|left|right)(?![a-zA-Z])")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|bm)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]]|\^\s*\{?\\circ\}?|°(?:\s?[CF]\b)?|\\degree|`")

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
_SHORT_UNIT = re.compile("(?i:[kcmn]?m|[km]?g|m?[sl]|hr?|ft|in|yd|mi|lb|oz|sq|k[wj]|hz|pa|of|an?|st|nd|rd|th)|[NJVWK]")
# Words that change the value before them, or offer another.
_NOT_A_UNIT = re.compile(
    r"and|not|maybe|perhaps|plus|minus|times|over|point|squared|cubed|factorial|sqrt|root|sin|cos|tan|log|exp|abc|xyz"
    r"|half|halves|(?:third|fourth|fifth|tenth|hundredth)s?|least|most|one|two|three|four|five|six|seven|eight|nine|ten"
)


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
        text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
        text = _VULGAR_FRACTION.sub(lambda found: f" {unicodedata.normalize('NFKC', found[0])}", text)
        text = _ROOT.sub(r"\\sqrt{\1}", text).translate(_SYMBOLS)
    return _GROUP_SEPARATOR.sub(",", text)


def undress(text: str) -> str:
    """An answer without what does not bear on its value: spacing, currency, degrees, emphasis, a full stop."""
    text = _DECORATION.sub("", _SPACING.sub(" ", to_latex(text)))
    return " ".join(text.split()).strip("*_ ").rstrip(".,;*_ ")


def without_fonts(text: str) -> str:
    r"""`\text{km}` as `km`."""
    return " ".join(_FONT.sub(r" \1", _FONT.sub(r" \1", text)).split())


def without_unit(text: str) -> str:
    r"""An expression without a closing `\text{ cm}^2`."""
    found = re.search(_FONT.pattern + r"(?:\^\{?[23]\}?)?$", text)
    return text[: found.start()] if found and found.start() and _is_unit(f" {found[1]}") else text


def read_number(text: str) -> Number | None:
    """The value of an answer that is one number, perhaps with a unit; None for anything else."""
    if len(text) > MAX_ANSWER_LENGTH:
        return None
    if text.isdecimal():
        return Number(Fraction(int(text)))
    found = _VALUE.fullmatch(without_fonts(undress(text)).rstrip("."))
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


def _magnitude(found: re.Match[str]) -> Fraction | None:
    def part(*names: str) -> Fraction:
        digits = next(filter(None, map(found.group, names)), "0")
        return Fraction(digits.replace(",", "").replace(" ", ""))

    if found["decimal"]:
        return part("decimal") * Fraction(10) ** int(part("power", "power2", "power3"))
    bottom = part("bottom", "bottom1", "bottom2")
    return part("whole", "whole2") + part("top", "top1", "top2") / bottom if bottom else None


def _is_unit(text: str) -> bool:
    """Short words are units only if they are known ones: `2x`, `3i` and `2 pi` are not 2 or 3."""
    words = re.findall(r"[^\W\d_]+", text)
    if words == ["a"] or not _UNIT_WORDS.fullmatch(text) or re.match(r"\s*[\^/-]|[a-zA-Z](?![a-zA-Z])", text):
        return False
    return all(
        _SHORT_UNIT.fullmatch(word) or (len(word) > 2 and not _NOT_A_UNIT.fullmatch(word.lower())) for word in words
    )
