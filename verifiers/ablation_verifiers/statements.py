"""Reads the answer out of what a tag or an announcement holds: a formula, a sentence, or several lines."""

import re
from typing import NamedTuple

from ablation_verifiers.announcements import without_headings
from ablation_verifiers.fallback import last_value
from ablation_verifiers.hedges import OR, together
from ablation_verifiers.marks import Mark
from ablation_verifiers.notation import MAX_ANSWER_LENGTH, SCALES, read_number
from ablation_verifiers.prose import (
    BULLET,
    HIDDEN,
    LAYOUT,
    first_word,
    has_digit,
    hide_maths,
    is_sentence,
    leads_on,
    lines_of,
    starts_with_word,
)
from ablation_verifiers.remarks import (
    before_remark,
    offers_another,
    remark_starts,
    without_markup,
    without_preamble,
    without_remark,
)

_MAX_AFTERTHOUGHT = 400  # a check with more text than this after it is a step of the working

_LAYOUT = re.compile(rf"{LAYOUT}|&(?==)|(?<==)&")
_SPOKEN_SIGN = re.compile(r"^(?:[Nn]egative|[Mm]inus) (?=\d)")
_ASSIGNMENT = re.compile(r"\W*[a-zA-Z](?:_\w)? ?=[^=]*")
_AFTERTHOUGHT = re.compile(
    r"(?:\n|(?<=[.!]) )[ *#(]{0,9}(?:(?:to |let me |let's |I |we )?(?:double-)?(?:check|verif|confirm)"
    r"|note\b(?! that)|explanation|reason\b|this (?:uses|follows|matches|comes|is because)|I hope)",
    re.IGNORECASE,
)
_CHANGES_THE_VALUE = re.compile(
    rf"{OR}|\b(?:plus|minus|squared|cubed|factorial|root|power|than|divided|multiplied|halves|thirds|fourths|fifths"
    rf"|tenths|at (?:least|most)|and a half"
    rf"|(?:times|over|to|out of) [\d{HIDDEN}]|times [a-z]\b|(?:is|are) (?:not|wrong))",
    re.IGNORECASE,
)
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")
_PREPOSITION = r"\b(?:in|for|per|at|after|with|on|from|each|every|when|if|of the)\b"
_CIRCUMSTANCE = re.compile(rf"\D*{_PREPOSITION}")
_BEFORE_A_GIVEN = re.compile(rf"(?:{_PREPOSITION}|\b(?:the|all|step)) $", re.IGNORECASE)
_AFTER_A_RESULT = re.compile(rf"[a-z %]*?(?= (?:{_PREPOSITION}|to ))")
_ANOTHER_CLAUSE = re.compile(r"\b(?:and|but)\b|[.,;] \S")
_SCALE = re.compile(rf"(?:(?:{'|'.join(SCALES)}|per ?cent)\b ?)*")
_DENIAL = re.compile(
    rf"(?:\bnot|n't(?: be)?|\bat (?:least|most)|(?:less|more|greater|fewer) than) \$?-?[\d.,{HIDDEN}]+\W*$",
    re.IGNORECASE,
)
_PREDICATE = re.compile(
    r"(?!.*(?:\b(?:not|if|whether|or|maybe|perhaps)\b|n't))(?:.* (?:is|are|was|be) (?:an? |on |at )?|[Aa]n? )(.+)"
)

_STATED_VALUE = (
    rf"\b(?:is|are|was|equals) (?:not |about )?[-$(]{{0,2}}[\d{HIDDEN}]"
    r"(?:(?!\b(?:is|are|was|only|holds|so|which|and)\b|[=.;] |, [a-z]{2}).){0,120}?"
)
_LINK = r",? (?:(?:and |which )?(?:it |this )?(?:is )?(?:occurs|occurring|attained|reached|achieved) )?"
_VALUE_THEN_CONDITION = re.compile(rf"{_STATED_VALUE}(?P<link>{_LINK}(?:when|if|at|for) )")
_NAMES_A_VARIABLE = re.compile(r"(?:\$|\\\()? ?(?:[a-zA-Z]|\\[a-z]+)(?:_\w)?(?: ?(?:[=<>≤≥]|\\[lg]eq?)| is (?=-?\d))")
_JOINS_CONDITIONS = re.compile(r"\b(?:and|or|is)\b")
_SECOND_CASE = re.compile(rf"\b(?:otherwise|else)\b|(?:,|\band|\bbut) \W?[\d{HIDDEN}]\S* (?:if|when|for|at)\b")


class Statement(NamedTuple):
    line: str
    ends_working: bool = False


def statement_of(mark: Mark) -> Statement:
    """The line of a mark that holds its answer: the first if that gives a value, and otherwise the working's last."""
    text = without_markup(mark.text)
    if "\\begin" in text:
        text = _LAYOUT.sub("", text)
    if "\n" not in text and len(text) <= MAX_ANSWER_LENGTH:
        return Statement(text)
    lines = lines_of(text[: 2 * MAX_ANSWER_LENGTH])
    if len(lines) > 1 and all(map(BULLET.match, lines[:2])):
        lines = [BULLET.sub("", line) for line in lines]
    if len(lines) > 1 and re.match(r"[-+=]\s", lines[1]):  # one formula, broken before an operator
        lines = [" ".join(lines)]
    if lines and (_is_bare(lines[0]) or (len(lines) == 1 and not first_word(lines[0]))):
        line = _listed(lines)
        return Statement(line if len(line) <= MAX_ANSWER_LENGTH else "")
    ending = lines_of(without_headings(_without_afterthought(text))[-MAX_ANSWER_LENGTH:]) or [""]
    line = next((line for line in reversed(ending) if re.search(r"[\d\\]", line)), ending[0])
    return Statement("" if re.match(OR, line, re.IGNORECASE) else line, ends_working=True)


def stated_value(mark: Mark, *, equation: bool = False) -> str:
    """The maths that a mark gives as its answer. With `equation`, an equation in a sentence keeps its left side."""
    if mark.is_whole or mark.text.isdecimal():
        return mark.text
    statement = statement_of(mark)
    line = _SPOKEN_SIGN.sub("-", without_preamble(statement.line))
    if (
        starts_with_word(line)
        or (statement.ends_working and first_word(line))
        or re.match(r"\d[.)] [A-Z][a-z]+ .*=", line)
    ):
        return _value_in_sentence(_up_to_bold_value(line, mark.text), equation)
    answer = without_remark(line)
    if not (word := first_word(answer)) or read_number(answer):
        return _without_stray_brace(answer)
    if re.search(r"(?: [-+*/]|[+*]) ?$", answer[: word.start()]):  # the "at" of `v - at` is a product
        return answer
    return _value_before_words(answer, word, equation)


def _value_before_words(answer: str, word: re.Match[str], equation: bool) -> str:
    """The 9 of "9 apples in 4 boxes", but not of "9 or more", "9 squared" or "9 hours 4 minutes"."""
    value, tail = answer[: word.start()].rstrip(" -("), hide_maths(answer)[word.start() :]
    if re.search(OR, tail):
        return together(re.split(r",? or ", answer))
    if leads_on(tail):
        return _value_in_sentence(answer, equation)
    has_more = re.search(rf"[\d{HIDDEN}]", re.sub(r"\^\{?[23]", "", tail))
    if _CHANGES_THE_VALUE.search(tail):
        return ""
    if tail.startswith("and ") and (has_more or len(tail.split()) < 4):  # a list: "12 and 13", "x and y"
        return answer
    if has_more and (not _CIRCUMSTANCE.match(tail) or _has_second_case(tail)):
        return answer if " and " in tail else ""
    scale = _SCALE.match(tail)
    return f"{value} {scale[0] if scale else ''}".strip()


def _up_to_bold_value(line: str, marked: str) -> str:
    """Cuts "It takes **3 hours** to fill 2 tanks" before "to". `marked` still has the asterisks of `line`."""
    lines = marked[-MAX_ANSWER_LENGTH:].splitlines() if "**" in marked else []
    source = next((source for source in lines if without_markup(source).endswith(line)), "")
    values = [bold for bold in _BOLD.finditer(source) if has_digit(bold[1])]
    if len(values) != 1 or _BEFORE_A_GIVEN.search(source, 0, values[0].start()):
        return line
    end = values[0].end()
    rest = hide_maths(source[end:])
    circumstance = _AFTER_A_RESULT.match(rest)
    if not circumstance or _CHANGES_THE_VALUE.search(rest) or leads_on(rest) or _ANOTHER_CLAUSE.search(rest):
        return line
    return without_markup(source[: end + circumstance.end()])


def stated_words(mark: Mark) -> list[str]:
    """The ways to read a mark as text: all of it, and then up to each place where a remark may begin."""
    if mark.is_whole or len(mark.text) > 2 * MAX_ANSWER_LENGTH:
        return [mark.text]
    lines = lines_of(without_markup(mark.text)) or [""]
    # A second short line is a second answer, not a remark.
    if len(lines) > 1 and (len(lines[1].split()) < 3 or offers_another(lines[1])):
        return [mark.text, " ".join(lines)]
    line = lines[0]
    starts = [start for start in remark_starts(line) if not re.fullmatch(r"\.\s+\w+\W*", line[start:])]
    cut = [] if any(offers_another(line[start:]) for start in starts) else [line[:start] for start in starts]
    return [mark.text, line, line.strip("*_`'!"), *cut]


def predicate(sentence: str) -> str:
    """The "even" of "The function is even"."""
    found = _PREDICATE.fullmatch(sentence) if len(sentence) <= 200 else None
    return found[1] if found else sentence


def _listed(lines: list[str]) -> str:
    """The first line, in one list with the values on the lines right below it."""
    answers = [lines[0].rstrip(",")]
    for line in lines[1:]:
        if offers_another(line):
            return ""
        if not _is_bare(line) or ("=" in line) != ("=" in lines[0]):
            break
        answers.append(line.rstrip(","))
    return together(answers)


def _is_bare(line: str) -> bool:
    """Whether a line gives a value, and is neither a sentence nor a step of the working."""
    value = before_remark(line)
    is_step = "=" in value and not _ASSIGNMENT.fullmatch(line)
    is_clause = "=" not in value and leads_on(hide_maths(value))
    return not (is_step or is_clause or is_sentence(value) or re.match(r"\d[.)] ", line))


def _without_afterthought(text: str) -> str:
    """`text` up to a check or a note that follows its first number."""
    digit = re.search(r"\d", text)
    afterthought = _AFTERTHOUGHT.search(text, max(digit.end(), len(text) - _MAX_AFTERTHOUGHT)) if digit else None
    return text[: afterthought.start()] if afterthought else text


def _value_in_sentence(sentence: str, equation: bool) -> str:
    sentence = _without_condition(_without_afterthought(sentence))
    for start in remark_starts(sentence):
        closes_the_sentence = re.fullmatch(r",? (?:\([^()]*\)\.?|(?:because|since) (?:(?!\. ).)*)", sentence[start:])
        if closes_the_sentence and has_digit(sentence[:start]):
            sentence = "" if offers_another(sentence[start:]) else sentence[:start]
            break
    if _DENIAL.search(hide_maths(sentence)):
        return ""
    return last_value(sentence, equation=equation, marked=True) or sentence


def _without_stray_brace(answer: str) -> str:
    r"""The answer of `\text{Answer: 5}`."""
    return re.sub(r"\}(?=[^{}]*$)", "", answer) if answer.count("}") == answer.count("{") + 1 else answer


def _has_second_case(condition: str) -> bool:
    """Whether `condition`, with its maths hidden, goes on to another value, as "if n is odd, and 4 otherwise" does."""
    return bool(_SECOND_CASE.search(condition))


def _without_condition(sentence: str) -> str:
    """Cuts "The maximum is 30 when x = 2" after the 30. A sentence that gives two cases has no single value."""
    shown = hide_maths(sentence)
    for found in _VALUE_THEN_CONDITION.finditer(shown):
        if not _NAMES_A_VARIABLE.match(sentence, found.end()):
            continue
        condition = shown[found.end() :]
        if _has_second_case(condition):
            return ""
        if not first_word(_JOINS_CONDITIONS.sub("", condition)):
            return sentence[: found.start("link")]
    return sentence
