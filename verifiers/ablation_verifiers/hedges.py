"""Notices where several answers are offered together. They become one list, which is judged as the list it is."""

import re

from ablation_verifiers.notation import read_number

OR = r"\b(?:or|maybe|perhaps|possibly)\b(?:\W{1,3}(?:maybe|perhaps|possibly|else|even|about|it is|it's))?"
MIGHT_BE = r"\b(?:(?:could|might|may) (?:also |well )?be|can also be|alternatively)\b"
CORRECTION = r"\b(?:wait|actually|oops|sorry|correction|mistake|wrong|incorrect|no[,.!])"

_FILLER = r"(?:[\s$*(){}]|\\[()\[\],; ]|\\q?quad|\\text)*+"
_BETWEEN_BOXES = re.compile(
    rf"{_FILLER}(?:(?:,{_FILLER})?(?:(?P<offer>{OR})|and)|,){_FILLER}(?:[a-z] ?= ?)?", re.IGNORECASE
)
_OFFER = re.compile(rf"{OR}|{MIGHT_BE}|\botherwise\b|^\W*(?:and\W*)?$", re.IGNORECASE)
CORRECTS = re.compile(CORRECTION, re.IGNORECASE)
_RIVAL = re.compile(
    rf"{_FILLER},?{_FILLER}(?i:{OR}){_FILLER}(-?\d++(?:[./]\d+)?+|[A-Z])[$)*]*(?:[.?](?!\d)|[ \t]*$|[\n<])"
)
_MAX_GAP = 80


def joint_of_boxes(gap: str) -> str | None:
    """The "or" or the "and" that the text between two boxes comes to. None if the second replaces the first."""
    found = _BETWEEN_BOXES.fullmatch(gap)
    return ("or" if found["offer"] else "and") if found else None


def joins_tags(gap: str) -> bool:
    """Whether the text between two tags leaves both standing. Otherwise the second replaces the first."""
    return len(gap) <= _MAX_GAP and bool(_OFFER.search(gap)) and not CORRECTS.search(gap)


def with_rival(answer: str, text: str, end: int) -> list[str]:
    r"""A marked answer, and the 6 of `\boxed{5} or 6`. The same value rounded or as a percentage is no rival."""
    rival = _RIVAL.match(text[end : end + _MAX_GAP])
    if rival and rival[1].isalpha():
        return [answer, rival[1]]
    if rival and (first := read_number(answer.strip())) and (second := read_number(rival[1])):
        decimals = len(rival[1].partition(".")[2])
        if not first.matches(second) and not (decimals and abs(first.value - second.value) * 10**decimals < 1):
            return [answer, rival[1]]
    return [answer]


def together(answers: list[str], joint: str = ", ") -> str:
    """One answer if they all say the same, as in "1/2 or 0.5"; otherwise the list."""
    if len(answers) == 1:
        return answers[0]
    values = {read_number(answer.strip()) or answer.strip() for answer in answers}
    return answers[-1] if len(values) == 1 else joint.join(answers)
