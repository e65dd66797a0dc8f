"""Tells the words of a short text from its maths."""

import re

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|abs|gcd|lcm|mod|pi|inf|infty|theta|alpha|beta"
HIDDEN = "\0"
LAYOUT = r"\\(?:begin|end)\{(?:equation|eqnarray|displaymath|align|aligned|gather)\*?\}"
BULLET = re.compile(r"^[ \t]*[-*•][ \t]+", re.MULTILINE)
_MAX_UNIT_WORDS = 3

# A run of letters is a product if it touches an operator, has no vowel, or spells the alphabet.
_WORD = re.compile(
    rf"(?<![\w\\^+/])(?<!\+ )(?!(?:(?:{FUNCTIONS})[xyz]?|abcd?|[b-df-hj-np-tv-z]+)(?![^\W\d_]))"
    r"(?:[^\W\d_]{3,}+|(?i:i[sfnt]|o[fnr]|[stdn]o|[whbm]e|a[stn]|[bm]y|rs)\b"
    r"|[MD][rs](?=\.? [A-Z])|I(?= [a-z]{2}|')|A(?= [a-z]{3}))"
    r"(?![\^_(]| \+)"
)
_LEADS_ON = re.compile(rf"(?:=|\b(?:is|are|makes?|gives?|equals?|costs?|leaves?))\W{{1,3}}[\d{HIDDEN}]")
_CONDITION = re.compile(r"\b(?:when|if|(?:at|for|with) [a-z])\b")
_DELIMITER = re.compile(r"\$\$|(?<!\\)\$|(?<!\\)\\[(\[]|\\begin\{[a-zA-Z*]{1,20}\}")
_CLOSING = {"\\(": "\\)", "\\[": "\\]"}
_GROUP = re.compile(r"\{[^{}]*\}")
_COMMAND = re.compile(r"\\[a-zA-Z]+")


def maths_spans(text: str) -> list[tuple[int, int]]:
    r"""Where `$...$`, `\(...\)`, display maths and environments are, with their delimiters. A price opens none."""
    spans, position = [], 0
    while opening := _DELIMITER.search(text, position):
        closing = _CLOSING.get(opening[0]) or opening[0].replace("\\begin", "\\end")
        position, end = opening.end(), text.find(closing, opening.end())
        if end > position and (closing != "$" or _is_inline_maths(text, opening.start(), end)):
            position = end + len(closing)
            spans.append((opening.start(), position))
    return spans


def hide_maths(text: str) -> str:
    """`text` at its own length, with `HIDDEN` over its LaTeX, so that only true words and stops can be found."""
    if "$" not in text and "\\" not in text:
        return text
    for start, end in maths_spans(text):
        text = text[:start] + HIDDEN * (end - start) + text[end:]
    return _hide_commands(text)


def has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def first_word(text: str) -> re.Match[str] | None:
    return _WORD.search(hide_maths(text))


def starts_with_word(text: str) -> bool:
    word = first_word(text)
    return bool(word and not re.search(r"[^\W_]|\\", text[: word.start()]))


def is_sentence(text: str) -> bool:
    """Whether `text` starts with a word, or has more words than a unit does."""
    return starts_with_word(text) or len(_WORD.findall(hide_maths(text))) > _MAX_UNIT_WORDS


def leads_on(text: str) -> bool:
    """Whether `text` leads on to a value: "5 pens cost 10" does, and "5 when x = 10" does not."""
    lead = _LEADS_ON.search(text)
    return bool(lead and not _CONDITION.search(text, 0, lead.start()))


def lines_of(text: str) -> list[str]:
    """The lines that are not blank. A formula that runs over several lines is one."""
    if "\n" not in text:
        return [text.strip()] if text.strip() else []
    joined = "".join(
        " " if (character, shown) == ("\n", HIDDEN) else character
        for character, shown in zip(text, hide_maths(text), strict=True)
    )
    return [line.strip() for line in joined.split("\n") if line.strip()]


def _is_inline_maths(text: str, start: int, end: int) -> bool:
    inside = text[start + 1 : end]
    is_price = text[start - 1 : start].isdigit() or text[end + 1 : end + 2].isdigit() or text[end - 1] == "\\"
    is_between_formulas = not re.match(r"\s*(?:[^\s,.;)]|\.\d)", inside)
    return not (is_price or is_between_formulas or "\n\n" in inside or _WORD.search(_hide_commands(inside)))


def _hide_commands(text: str) -> str:
    for pattern in (_GROUP, _GROUP, _GROUP, _COMMAND):
        text = pattern.sub(lambda found: HIDDEN * len(found[0]), text)
    return text
