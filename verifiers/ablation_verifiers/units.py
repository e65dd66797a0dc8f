"""Notices where an answer's unit conflicts with the reference's. Units are never converted.

Only units in the table can conflict, so a noun, or a unit on one side alone, changes nothing.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import (
    MAX_ANSWER_LENGTH,
    SCALES,
    read_number,
    to_latex,
    undress,
    without_fonts,
    without_unit,
)
from ablation_verifiers.prose import has_digit, maths_spans
from ablation_verifiers.remarks import remark_starts
from ablation_verifiers.statements import statement_of
from ablation_verifiers.tags import after_thinking

# Each entry is one unit in all its spellings, without the plural's s. A spelling in two entries may mean either.
_TIMES = "second sec s, minute min, hour hr h"
_LENGTHS = (
    "nanometer nanometre nm, millimeter millimetre mm, centimeter centimetre cm, decimeter decimetre dm, "
    "meter metre m, kilometer kilometre km, inch inches in, foot feet ft, yard yd, mile mi"
)
_CURRENCIES = "dollar usd buck, cent penny pennies pence, euro eur, sterling pound gbp, yen jpy, yuan yen, rupee inr"
_OTHERS = (
    "millisecond ms, day, week wk, month, year yr, decade, century centuries, acre, hectare, "
    "milligram mg, gram gramme g, kilogram kilogramme kilo kg, ounce oz, lb pound, ton tonne, "
    "milliliter millilitre ml cc, liter litre l, gallon gal, quart qt, pint, cup, tablespoon tbsp, teaspoon tsp, "
    "arc degree deg, radian rad, celsius centigrade degree, fahrenheit degree, kelvin k, percent, "
    "newton n, kilonewton kn, joule j, kilojoule kj, calorie cal, kilocalorie kcal calorie, electronvolt ev, "
    "watt w, kilowatt kw, volt v, ampere amp, ohm, pascal pa, kilopascal kpa, atmosphere atm, mole mol, "
    "hertz hz, kilohertz khz, megahertz mhz, byte, kilobyte kb, megabyte mb, gigabyte gb, terabyte tb"
)
_RATES = {"mph": "mile per hour", "kph": "km per hour", "kmh": "km per hour", "kmph": "km per hour"}
_SIGNS = {
    r"\%": "%",
    "%": " percent ",
    "per cent ": "percent ",
    r"^{\circ}": "°",
    r"^\circ": "°",
    r"\degree": "°",
    "°": " degree ",
    "¢": " cent ",
    r"\$": "$",
    "$": " dollar ",
    "€": " euro ",
    "£": " sterling ",
    "¥": " yen ",
    "₹": " rupee ",
}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3} | {f"^{power}": power for power in (-3, -2, -1, 1, 2, 3)}
_PER = ("/", "per", "a", "an", "each", "every")
_FILLERS = {"(", "[", "-", "more", "fewer", "extra", "additional", "whole", "full", "total", "us", "fluid", *SCALES}
_TOKEN = re.compile(r"\^-?\d+|\d+(?:[.,]\d+)*|\\?[^\W\d_]+|\S")


def _meanings(table: str) -> dict[str, frozenset[str]]:
    units = [entry.split() for entry in table.split(",")]
    return {word: frozenset(unit[0] for unit in units if word in unit) for spellings in units for word in spellings}


_MEANINGS = _meanings(", ".join([_TIMES, _LENGTHS, _CURRENCIES, _OTHERS]))
_TIME, _LENGTH, _MONEY = (frozenset(_meanings(table)) for table in (_TIMES, _LENGTHS, _CURRENCIES))
_SIGN_FIRST = ("dollar", "euro", "sterling", "yen", "rupee")


class Factor(NamedTuple):
    meanings: frozenset[str]
    power: int


Unit = tuple[Factor, ...]


def has_other_unit(completion: str, final: str, reference: str) -> bool:
    """Whether `completion` gives `final`, its answer, in a unit that conflicts with that of `reference`."""
    expected = _reference_unit(reference)
    return bool(expected) and any(_conflict(unit, expected) for unit, _ in _units_of(final, *_answer_line(completion)))


def with_unit(value: str, sentence: str) -> str:
    """The "5 hours" of "It takes 5 hours", whose `value` is 5."""
    units = [] if _reference_unit(value) else _units_of(value, sentence, is_marked=True)
    return f"{value} {units[0][1]}" if units and units[0][1] else value


@lru_cache(maxsize=1024)
def _reference_unit(reference: str) -> Unit:
    tokens = [] if reference.isdecimal() else _tokens(reference)
    start, end = _value_span(tokens)
    if tokens[end:] and len(tokens[end]) == 1:  # in `2m + 3g` and `\frac{h}{m}` the letters are variables
        value = undress(reference).rpartition("=")[2].strip()
        if not read_number(value) and without_unit(value) == value:
            return ()
    return _unit_around(tokens, start, end)[0]


def _answer_line(completion: str) -> tuple[str, bool]:
    """The text that holds the final answer, and whether that is marked."""
    text = after_thinking(completion)
    mark = find_mark(text)
    if mark is None:
        return text[-MAX_ANSWER_LENGTH:], False
    if not mark.is_whole:
        line = statement_of(mark).line
        # A remark without a number may be the unit, as in "5 (days)".
        cuts = (at for at in remark_starts(line) if has_digit(line[:at]) and has_digit(line[at:]))
        return line[: next(cuts, len(line))], True
    _, box, after = text.rpartition(f"{mark.text}}}")  # the unit may follow the box
    after = after[:60].lstrip("$").partition("\n")[0] if box else ""
    return f"{mark.text} {after.replace('$', '')}", True


def _units_of(final: str, source: str, is_marked: bool) -> list[tuple[Unit, str]]:
    """The unit, and its words, of the value of `final` where it stands in `source`. A hedge may have several."""
    own, tokens = _tokens(final), _tokens(source)
    start, end = _value_span(own)
    value = own[start:end]
    places = [place for place in range(len(tokens)) if value and tokens[place : place + len(value)] == value]
    if not places:
        tokens, places = own, [start]
    opens = is_marked and not any(len(token) > 2 and token not in _SIGN_FIRST for token in tokens[: places[0]])
    chosen = places[0] if opens else places[-1]
    is_hedge = len(places) > 1 and "or" in tokens[places[-2] : places[-1]] and places[-1] - places[-2] < 8
    units = []
    for place in [chosen, *places[-2:]] if is_hedge else [chosen]:
        after = place + len(value)
        unit, length = _unit_around(tokens, place, after)
        words = [token for token in tokens[after : after + length] if token not in (*SCALES, "(", "[", "-")]
        if unit and place and tokens[place - 1] in _SIGN_FIRST:
            words.insert(0, tokens[place - 1])
        units.append((unit, " ".join(words).replace(" ^", "^").replace(" / ", "/")))
    return units


def _tokens(text: str) -> list[str]:
    """Numbers, words and signs without LaTeX's dress. Signs of units are spelled out."""
    text = to_latex(text)
    for start, end in reversed(maths_spans(text)):  # these dollars are no currency
        text = f"{text[:start]} {text[start:end].strip('$')} {text[end:]}"
    for sign, word in _SIGNS.items():
        text = f"{text} ".replace(sign, word)
    text = without_fonts(undress(text)).lower().replace("{", "").replace("}", " ").replace("*", " ")
    text = f"{text} ".replace("degree c ", "celsius ").replace("degree f ", "fahrenheit ")
    tokens = [part for token in _TOKEN.findall(text) for part in _RATES.get(token, token).split()]
    return [token for token in tokens if token not in (r"\cdot", r"\boxed")]


def _value_span(tokens: list[str]) -> tuple[int, int]:
    """Where the value is in one answer: after any name, sign and currency, and before any unit."""
    start = len(tokens) - tokens[::-1].index("=") if "=" in tokens else 0
    while start < len(tokens) - 1 and tokens[start] in ("-", "+", *_SIGN_FIRST):
        start += 1
    ends = (end for end in range(start + 1, len(tokens)) if tokens[end][0].isalpha() and _read_unit(tokens, end)[0])
    end = next(ends, len(tokens))
    words = (
        at for at in range(start + 1, end) if tokens[at].isalpha() and (len(tokens[at]) > 2 or tokens[at] in _PER[2:])
    )
    end = next(words, end)
    return start, end - (end > start + 1 and tokens[end - 1] in ("(", "[", "/"))


def _unit_around(tokens: list[str], start: int, end: int) -> tuple[Unit, int]:
    """The unit of the value at `start:end`, and how many tokens after the value belong to it."""
    unit, length = _read_unit(tokens, end)
    before = [token for token in tokens[max(0, start - 2) : start] if token != "-"]
    if before and before[-1] in _SIGN_FIRST and not (unit and unit[0].meanings & _MONEY):
        rate = unit if unit and unit[0].power < 0 else ()
        return (Factor(_MEANINGS[before[-1]], 1), *rate), length * bool(rate)
    return (unit, length) if unit and unit[0].power > 0 else ((), 0)


def _read_unit(tokens: list[str], start: int) -> tuple[Unit, int]:
    """The unit that begins at `start`, as far as its words are known, and its length."""
    factors: list[Factor] = []
    sign, power, length = 1, 1, 0
    for index, token in enumerate(tokens[start : start + 12]):
        following = "".join(tokens[start + index + 1 : start + index + 2])
        meanings = _MEANINGS.get(token) or _MEANINGS.get(token.removesuffix("s"))
        if token == "in" and following.isalnum() and following != "per":  # "5 in all"
            break
        if meanings and factors and "arc" in factors[-1].meanings:  # "degrees Celsius"
            factors.pop()
        if meanings:
            factors.append(Factor(meanings, sign * power))
            power, length = 1, index + 1
        elif token in _POWER_AFTER and factors and length == index:
            factors[-1] = factors[-1]._replace(power=factors[-1].power * _POWER_AFTER[token])
            length = index + 1
        elif token in _POWER_BEFORE:
            power = _POWER_BEFORE[token]
        elif token in _PER:
            sign = -1
        elif (factors or token not in _FILLERS) and not (token == "." and power > 1):  # "sq. ft"
            break
    return tuple(factors), length


def _conflict(one: Unit, other: Unit) -> bool:
    if not one or not other:
        return False
    shorter, longer = sorted((one, other), key=len)
    is_speed = bool(longer[0].meanings & _LENGTH and longer[-1].meanings & _TIME)
    if len(shorter) == 1 and longer[-1].power < 0 and not is_speed:  # "$5 an hour" is $5, but 60 km/h is no distance
        longer = longer[:1]
    return any(_power(shorter, factor) != _power(longer, factor) for factor in shorter + longer)


def _power(unit: Unit, factor: Factor) -> int:
    return sum(own.power for own in unit if own.meanings & factor.meanings)
