"""Parts the value that a sentence states from the condition under which it holds."""

import re

from ablation_verifiers.prose import HIDDEN, first_word, hide_maths

_STATED_VALUE = (
    rf"\b(?:is|are|was|equals) (?:not |about )?[-$(]{{0,2}}[\d{HIDDEN}]"
    r"(?:(?!\b(?:is|are|was|only|holds|so|which|and)\b|[=.;] |, [a-z]{2}).){0,120}?"
)
_LINK = r",? (?:(?:and |which )?(?:it |this )?(?:is )?(?:occurs|occurring|attained|reached|achieved) )?"
_VALUE_THEN_CONDITION = re.compile(rf"{_STATED_VALUE}(?P<link>{_LINK}(?:when|if|at|for) )")
_NAMES_A_VARIABLE = re.compile(r"(?:\$|\\\()? ?(?:[a-zA-Z]|\\[a-z]+)(?:_\w)?(?: ?(?:[=<>≤≥]|\\[lg]eq?)| is (?=-?\d))")
_JOINS_CONDITIONS = re.compile(r"\b(?:and|or|is)\b")
_SECOND_CASE = re.compile(rf"\b(?:otherwise|else)\b|(?:,|\band|\bbut) \W?[\d{HIDDEN}]\S* (?:if|when|for|at)\b")


def has_second_case(condition: str) -> bool:
    """Whether `condition`, with its maths hidden, goes on to another value, as "if n is odd, and 4 otherwise" does."""
    return bool(_SECOND_CASE.search(condition))


def without_condition(sentence: str) -> str:
    """Cuts "The maximum is 30 when x = 2" after the 30. A sentence that gives two cases has no single value."""
    shown = hide_maths(sentence)
    for found in _VALUE_THEN_CONDITION.finditer(shown):
        if not _NAMES_A_VARIABLE.match(sentence, found.end()):
            continue
        condition = shown[found.end() :]
        if has_second_case(condition):
            return ""
        if not first_word(_JOINS_CONDITIONS.sub("", condition)):
            return sentence[: found.start("link")]
    return sentence
