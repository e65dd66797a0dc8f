r"""Finds the final answer: the last `\boxed{}`, else what follows the last `####`, else the last number.

Where several answers are offered together, all of them are returned, so that a hedge is judged as the list it is.
Every pattern runs on a bounded stretch of text, so time stays linear in the length of the completion.
"""

import re

from ablation_verifiers.notation import MAX_ANSWER_LENGTH, SCALES, read_number, to_latex

_LAST_BOX = re.compile(r"(?s:.*)(\\(?:boxed|fbox))(?![a-zA-Z])")
_BOX_OPENING = re.compile(r"\s*\{")
_BRACELESS = re.compile(r" +([^\s$]+)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_OR = r"\b(?:or|maybe|perhaps|possibly)\b(?:\W{1,3}(?:maybe|perhaps|possibly|else|even|about|it is|it's))?"
_FILLER = r"(?:[\s$*(){}]|\\[()\[\],; ]|\\q?quad|\\text)*"
_BETWEEN_BOXES = re.compile(rf"{_FILLER}(?:(?:,{_FILLER})?(?:{_OR}|and)|,){_FILLER}(?:[a-z] ?= ?)?", re.IGNORECASE)

_LAST_DIGIT = re.compile(r"(?s:.*)[\d¼-¾⅐-⅞]")
_NUMBER = re.compile(
    r"(?:(?<![\w)}\]%])-(?:\\?[$€£])?)?"
    r"(?:\d{1,3} +\d{1,3}/\d+|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[/:]\d+(?:[.,]\d+)*)*)"
    r"(?:[eE][-+]?\d+|\s*(?:\\times|\\cdot|[x*])\s*10\^(?:\{[-+]?\d+\}|-?\d+))?"
    rf"(?: ?\\?%| percent\b| (?:{'|'.join(SCALES)})\b)?"
)
_MATHS = re.compile(r"(?<!\\)\$\$?([^\s$][^$]*)(?<!\\)\$(?!\d)|\$\$([^$]+)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_LATEX = re.compile(r"\\[a-zA-Z]|\^")
_UNIT_POWER = re.compile(r"(?:(?<![a-zA-Z\\])(?:[kcm]?m|ft|in|s|units?))\}?\^\{?[23]\}?")
_OFFERS_ANOTHER = re.compile(rf"(?: [a-z]+)?[\s,$*(]*{_OR}[\s,$*]*(?:[a-z] ?= ?)?", re.IGNORECASE)
_LISTS_ANOTHER = re.compile(r"\$?\s*[,;]\s*(?:and )?\$?")
_REMARK = re.compile(r"([^()]+) \(((?=[^()]*[a-z]{4})[^()\\]*)\)\.?")
_MISSING = re.compile(r"#?N/A|<NA>|NaN|null|#(?:REF|VALUE|NUM|NAME|DIV/0)[!?]", re.IGNORECASE)


def final_answer(text: str) -> str:
    """The answer that `text` ends on; empty if it gives none."""
    marked = marked_answer(text)
    if marked is None:
        return _last_number(text)
    if _LAST_BOX.match(text):
        return marked
    if (remark := _REMARK.fullmatch(marked)) and not re.search(_OR, remark[2]) and read_number(remark[1]):
        return remark[1]
    # A sentence after the hashes, or a Markdown heading with the working below it.
    is_prose = re.match(r"[\W_]*(?<!\\)[^\W\d_]{2,}[ :*]", marked + " ")
    return (is_prose and _last_number(text.rpartition("####")[2])) or marked


def marked_answer(text: str) -> str | None:
    """What is in the last box, else the line after the last `####`. None if `text` has neither mark."""
    if box := _LAST_BOX.match(text):
        answer = _boxed(text, box)
    elif "####" in text:
        answer = text.rpartition("####")[2].lstrip(": \t\r\n").partition("\n")[0].partition("</")[0]
    else:
        return None
    return answer.strip() if len(answer) <= MAX_ANSWER_LENGTH else ""


def bare_reference(answer: str) -> str:
    """A reference without the worked solution around it. ValueError says why there is none."""
    marked = marked_answer(answer)
    bare = answer.strip() if marked is None else marked
    if not bare:
        raise ValueError("is blank" if marked is None else "has an empty or unclosed \\boxed{} or ####")
    if _MISSING.fullmatch(bare):
        raise ValueError(f"{bare!r} marks a missing value")
    return bare


def _boxed(text: str, box: re.Match[str]) -> str:
    """The content of `box`, after that of any boxes joined to it by a comma, "and" or "or"."""
    answers = [_content(text, box.end())[0]]
    floor = max(0, box.start(1) - MAX_ANSWER_LENGTH)
    while answers[0].strip() and (earlier := _LAST_BOX.match(text, floor, box.start(1))):
        content, end = _content(text, earlier.end())
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start(1)):
            break
        answers, box = [content, *answers], earlier
    return _together(answers)


def _content(text: str, start: int) -> tuple[str, int]:
    """What a box holds, and where it ends. An unclosed box holds nothing."""
    limit = start + MAX_ANSWER_LENGTH
    opening = _BOX_OPENING.match(text, start, limit)
    if not opening:
        bare = _BRACELESS.match(text, start, limit)
        return (bare[1], bare.end()) if bare else ("", start)
    depth = 1
    for brace in _BRACE.finditer(text, opening.end(), limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[opening.end() : brace.start()], brace.end()
    return "", start


def _last_number(text: str) -> str:
    digit = _LAST_DIGIT.match(text)
    if not digit:
        return ""
    start = max(0, digit.end() - 400)
    window = to_latex(text[start : digit.end() + 100])
    has_latex = "\\" in window or "^" in window
    if has_latex:
        window = _UNIT_POWER.sub("", window)
    # Only the last few numbers matter, and without LaTeX they start at a word shortly before the end.
    near_end = 0 if has_latex else window.rfind(" ", 0, max(0, digit.end() - start - 60)) + 1
    numbers = list(_NUMBER.finditer(window, near_end))
    if not numbers or (start and numbers[-1].start() < 2):  # the window may have cut the number itself
        return ""
    last = numbers[-1]
    answer, begins = _expression_around(window, last) or (last[0], last.start())
    earlier = [number for number in numbers if number.end() <= begins]
    if not earlier:
        return answer
    rival, _ = _expression_around(window, earlier[-1]) or (earlier[-1][0], 0)
    gap = window[earlier[-1].end() : begins].lstrip("}")
    # "In 2020, 15 people came" is not a list; "4, 5, 6 apples" and a closing "5, 6" are.
    ends_here = not re.search(r"\w", window[last.end() :])
    third = len(earlier) > 1 and _LISTS_ANOTHER.fullmatch(window, earlier[-2].end(), earlier[-1].start())
    is_list = (_LISTS_ANOTHER.fullmatch(gap) and (ends_here or third)) or (gap == " and " and third)
    is_range = gap.startswith(" and") and window[: earlier[-1].start()].rstrip("$").endswith("between ")
    return _together([rival, answer]) if is_list or is_range or _OFFERS_ANOTHER.fullmatch(gap) else answer


def _expression_around(text: str, number: re.Match[str]) -> tuple[str, int] | None:
    r"""The LaTeX that `number` is only a part of, and where it starts: the 8 of `\frac{3}{8}` is no answer."""
    if not _LATEX.search(text):
        return None
    spans = [found.span(found.lastindex or 0) for found in _MATHS.finditer(text)]
    spans += [found.span() for found in re.finditer(r"[^\s$]+", text)]
    start, end = next(((a, b) for a, b in spans if a <= number.start() and number.end() <= b), (0, 0))
    start = max(start, text.rfind("=", start, number.start()) + 1)
    return (text[start:end], start) if _LATEX.search(text, start, end) else None


def _together(answers: list[str]) -> str:
    """One answer if they all say the same, as in "1/2 or 0.5"; otherwise the list."""
    values = {read_number(answer.strip()) or answer.strip() for answer in answers}
    return answers[-1] if len(values) == 1 else ", ".join(answers)
