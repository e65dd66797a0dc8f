r"""Reads the last `\boxed{}`."""

import re

from ablation_verifiers.hedges import joint_of_boxes, together, with_rival
from ablation_verifiers.notation import MAX_ANSWER_LENGTH

_LAST_BOX = re.compile(r"(?s:.*)(\\(?:boxed|fbox))(?![a-zA-Z])")
_OPENING = re.compile(r"\s*\{| +(?P<braceless>[^\s$]+)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def boxed_answer(text: str, *, rivals: bool = True, words: bool = False) -> str | None:
    """What the last box holds, after any boxes joined to it by a comma, "and" or "or". None if there is no box.

    With `rivals`, an unboxed alternative right after the box joins the list too. With `words` an "or" is kept: it
    lists the roots of an equation, but it does not select two options.
    """
    if not (box := _LAST_BOX.match(text)):
        return None
    content, end = _content(text, box.end())
    answers = with_rival(content, text, end) if rivals and content.strip() else [content]
    is_offer = len(answers) > 1
    floor = max(0, box.start(1) - MAX_ANSWER_LENGTH)
    while answers[0].strip() and (earlier := _LAST_BOX.match(text, floor, box.start(1))):
        content, end = _content(text, earlier.end())
        if not (joint := joint_of_boxes(text[end : box.start(1)])):
            break
        is_offer = is_offer or joint == "or"
        answers, box = [content, *answers], earlier
    answer = together(answers, " or " if words and is_offer else ", ").strip()
    return answer if len(answer) <= MAX_ANSWER_LENGTH else ""


def _content(text: str, start: int) -> tuple[str, int]:
    """What a box holds, and where it ends. An unclosed box holds nothing."""
    limit = start + MAX_ANSWER_LENGTH
    if not (opening := _OPENING.match(text, start, limit)):
        return "", start
    if opening["braceless"]:
        return opening["braceless"], opening.end()
    depth = 1
    for brace in _BRACE.finditer(text, opening.end(), limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[opening.end() : brace.start()], brace.end()
    return "", start
