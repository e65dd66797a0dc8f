"""Parts a stated answer from the words around it. A remark that offers another answer is no remark."""

import re

from ablation_verifiers.hedges import MIGHT_BE, OR, together
from ablation_verifiers.prose import hide_maths

_MARKUP = re.compile(
    r"(?<![\w)])\*\*|\*\*(?![\w(])|```(?:math|latex|text)?|<\|\w{1,20}\|>|</?(?:b|i|p|strong|em)>"
    r"|<<[^<>=\n]{1,80}=[^<>=\n]{1,30}>>"  # GSM8K's calculator notes
    r"|(?<=\S )[*_](?P<italics>\(?[^\W\d_][^*_\n]{2,200})[*_](?=\.?(?:\n|$))"
)
_ORNAMENT = re.compile('["“”\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]')
_PREAMBLE = re.compile(
    r"(?:[\s:,=≈→]|\\approx|(?:about|approximately|around|roughly|exactly|therefore|thus|then|simply|just|indeed"
    r"|clearly|equal to)\b(?=.))*+",
    re.IGNORECASE,
)
_CONNECTIVE = (
    r"(?:because|since|which|where|so|as|i\.e\.|given\sthat|after\sall|see|and\s(?:I|we|this)(?!\s(?:think|guess))"
    r"|(?:rounded\s|correct\s)?to\s\w+\s(?:decimal|significant|places?)(?!.{0,20}\sis\s))(?![^\W_])"
)
_IN_WORDS = r"(?:[^\W\d_]{4}|[=≈]|\b(?:or|not|see|no|d\.?p|s\.?f)\b|i\.e\.)"
_REMARK_START = re.compile(
    rf"""(?<!\.\.)(?<![ .][ap]\.m)(?<!\b[MD][rs])(?<!\bMrs)\.\s+
            (?=\(?[^\W\d_]+[ ,:'!]|\(?[^\W\d_]{{4,}}[.!]?$|[^=]{{1,60}}=|\d+\s[a-z]+\s[a-z])
      | (?<=[^\W\d_])!\s+ | (?<=[ .][ap]\.m\.)\s+(?=[A-Z])
      | (?:(?<=^[Yy]es)|(?<=^[Nn]o))(?::|\s-)\s+(?=\S+\s\S+\s)
      | [,;]?\s+(?={_CONNECTIVE}\s)
      | [,;]\s+(?=(?:not|it|it's|the|this|that|they|there|he|she|we|I|by|from|using|with|if|when|but|though)\s)
      | ;\s+(?=[^\W\d_]{{4,}}[ :])
      | [,;]\s+(?=[^,;]{{1,40}}\s(?:is|are|was|has|have|does|can)\s)
      | (?:\s+[-\N{{EN DASH}}]\s+|\s*(?:\N{{EM DASH}}|--)\s*)(?=[^\W\d_]{{2,}}\s[^\W\d_]{{2}}|[^\W\d_]{{5}})
      | \s+(?=[(\[](?=[^()\[\]]*?{_IN_WORDS})(?:[^()\[\]]|\([^()]*\)|\[[^\[\]]*\])*+[)\]]
            (?:\.?$|[.,;]\s|\s[^\W\d_]{{2}}))
    """,
    re.VERBOSE,
)
_OFFERS_ANOTHER = re.compile(
    rf"^[\s(\[,.;\N{{EM DASH}}-]*(?:(?:but|though) )?(?:{OR})"
    rf"|(?!alternatively\W+(?:\S+ ){{4}})(?:{MIGHT_BE}|\bor (?:maybe|perhaps|possibly)\b)"
    r"(?=[^.]{0,20}(?:[\d\\]|(?-i:\b[A-Z]\b))|\W*\w+\W*$)|^\W*but\b[^.]*\d|^\W*(?:at (?:least|most)|squared|cubed)\W*$",
    re.IGNORECASE,
)
_STOP_IN_MATHS = re.compile(r"([.,])(\$\$?|\\[)\]])(?=\s|$)")
_OWN_WORKING = re.compile(r"(\$?(\d{1,9})) \((\d{1,9}) ?([-+x*/\N{MULTIPLICATION SIGN}]) ?(\d{1,9})\)\.?")
_RESTATED = re.compile(r"[\s(,.]*or,? (?:equivalently,? )?(.+?)[).]*", re.IGNORECASE)


def without_markup(text: str) -> str:
    """`text` without Markdown's emphasis and fences, quotation marks, ticks and the like."""
    if "*" in text or "`" in text or "<" in text or " _" in text:
        text = _MARKUP.sub(r"\g<italics>", text)
    text = _STOP_IN_MATHS.sub(r"\2\1", text) if "." in text or "," in text else text
    return (_ORNAMENT.sub("", text) if '"' in text or not text.isascii() else text).strip()


def without_preamble(text: str) -> str:
    """The 5 of "therefore, about 5"."""
    found = _PREAMBLE.match(text)
    return text[found.end() :] if found else text


def offers_another(remark: str) -> bool:
    return bool(_OFFERS_ANOTHER.search(remark))


def remark_starts(line: str) -> list[int]:
    """Each place where the answer may end and a remark begin."""
    starts = (found.start() for found in _REMARK_START.finditer(hide_maths(line)))
    return [start for start in starts if start and line.count("(", 0, start) <= _closings(line, start)]


def before_remark(line: str) -> str:
    """`line` up to its first remark, whatever that says."""
    return line[: min(remark_starts(line), default=len(line))] if " " in line else line


def without_remark(line: str) -> str:
    """`line` up to its first remark. If that offers another answer, the result is both, or else empty."""
    if " " not in line:
        return line
    if not (starts := remark_starts(line)):
        return _without_own_working(line)
    answer, remark = line[: starts[0]], line[starts[0] :]
    if not offers_another(remark):
        return answer
    other = _RESTATED.fullmatch(remark)
    return answer if other and together([other[1], answer]) == answer else ""


def _without_own_working(line: str) -> str:
    """`84 (6 * 14)` as `84`. Where the brackets come to another value, the line is a product."""
    if not (found := _OWN_WORKING.fullmatch(line)):
        return line
    value, left, right = map(int, found.group(2, 3, 5))
    holds = {"+": left + right == value, "-": left - right == value, "/": left == value * right}
    return found[1] if holds.get(found[4], left * right == value) else line


def _closings(line: str, end: int) -> int:
    return line.count(")", 0, end) + line.count("]", 0, end)  # an interval may close with either
