"""Finds the value that prose ends on: its last number, with the formula that the number is a part of."""

import re

from ablation_verifiers.hedges import OR, together
from ablation_verifiers.notation import SCALES, to_latex
from ablation_verifiers.prose import FUNCTIONS, LAYOUT, maths_spans

_BEFORE, _AFTER = 400, 100  # characters read around the last digit

_LAST_DIGIT = re.compile(r"(?s:.*)[\d¼-¾⅐-⅞²³₀-₉]")
_NUMBER = re.compile(
    r"(?:(?<![\w)}\]%])-(?:\\?[$€£])?)?"
    r"(?:\d{1,3} +\d{1,3}/\d+"
    r"|(?:\d{1,3}(?:,\d{3})+(?!\d)|[1-9]\d{0,2}(?: \d{3})+(?![\d/]|,\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:[/:]\d+(?:[.,]\d+)*)*)"
    r"(?:[eE][-+]?\d+|\s*(?:\\times|\\cdot|[x*])\s*10\^(?:\{[-+]?\d+\}|-?\d+))?"
    rf"(?: ?\\?%| percent\b| (?:{'|'.join(SCALES)})\b)?"
)
_UNIT_POWER = re.compile(
    r"(?<![a-zA-Z\\])((?:[kcm]m|ft|in|units?|(?<=[\d/] )[ms]|(?<=[{/])[ms])\}?)"
    r"(?:\^(?:\{[23]\}|[23])|(?:\$|\\\()\^\{?[23]\}?(?:\$|\\\)))"
)
# What leads up to a number that names a part of the task, or that the writer does not stand by.
_NO_RESULT = re.compile(
    r"\b(?:(?<!each )(?<!every )(?<!per )(?:problem|question|exercise)(?: number| no\.)? #?|(?<![\w,] )step |not \$?"
    r"|I(?: can ?not| can.t| could ?n.t| do(?: not|n.t) (?:know|understand)|(?: am|.m) (?:unable|not able)"
    r"| give up)\b"
    r"(?:(?!\b(?:but|so)\b)[^.;:=\n])*)$",
    re.IGNORECASE,
)
_SPOKEN_BASE = re.compile(r"(?<=\d)(\$|\\\))? (\()?(?:in )?base[ -](\d+)(?(2)\))")
_OFFERS_ANOTHER = re.compile(rf"(?: [a-z]+)?[\s,$*(]*{OR}[\s,$*]*(?:[a-z] ?= ?)?", re.IGNORECASE)
_MAY_JOIN = re.compile(rf"{OR}|and|[,;]", re.IGNORECASE)
_LISTS_ANOTHER = re.compile(r"\$?\s*[,;]\s*(?:and )?\$?")
_NAMES_ANOTHER = re.compile(r"[ $]* and [ $]*([a-z]) ?= ?")
_DELIMITERS = re.compile(r"^(?:\$\$?|\\[(\[])|(?:\$\$?|\\[)\]])$")
_LAYOUT = re.compile(LAYOUT)
_ROW_EDGE = re.compile(rf"{LAYOUT}|\\\\")
_CLOSING_FORMULA = re.compile(r"(?:\b(?:is|equals|are|get|find|gives|obtain|[Tt]hus|[Hh]ence|[Tt]herefore),?|[:=])\s*$")

_STANDS_APART = re.compile(rf"(?:^|\n|= |(?<![\w\\])(?!{FUNCTIONS})[a-zA-Z]{{2,}} )\$?$")
_TOUCHES = re.compile(r"[^\s.]|\.\S| [^\w\s]")
_TOKEN = re.compile(r"(?:\\text\{[^{}]*\}|[^\s$=])+")
_TUPLE = re.compile(r"(?<![\w}])[(\[](?:[^()\[\]]{1,60}, ?)[^(),\[\]]{1,30}[)\]]")
_LETTERS = re.compile(rf"\\text\{{[^{{}}]*\}}|\\[a-zA-Z]+|{FUNCTIONS}|([^\W\d_]{{3,}}|^\W*[^\W\d_]{{2}}\W*$)")
_OPERATOR = r"[-+*/^<>]|\\(?:times|cdot|div|pm|cup|cap|[lg]eq?)"
_ENDS_OPEN = re.compile(rf"(?:{_OPERATOR}|{FUNCTIONS})$")
_STARTS_OPEN = re.compile(rf"{_OPERATOR}|\\(?:sqrt|pi|d?frac)")
# LaTeX, a subscript, a function, or a letter that is added to something: `5 x 3`, `12g` and `3rd` are none.
_ALGEBRA = re.compile(
    rf"\\[a-zA-Z]|\^|\w_[\d{{]|(?:{FUNCTIONS})[( ]|(?<![a-zA-Z])[a-zA-Z]{{1,2}}\)? ?[-+<>] ?[\d(a-z]"
    r"|[-+] ?\d*[a-zA-Z](?![a-zA-Z])|\d[nxyzi]\b(?! ?\d)|\b[a-z]/\d|\d/[nxyz]\b"
)


def last_value(text: str, *, equation: bool = False, marked: bool = False) -> str:
    """Empty if there is none. With `equation`, a formula keeps its left side.

    In `marked` text even bare arithmetic is one formula. Elsewhere `20-12` is as likely a range or a score.
    """
    digit = _LAST_DIGIT.match(text)
    if closing := _closing_formula(text, digit.end() if digit else 0):
        return closing if equation else closing.rpartition("=")[2]
    if not digit:
        return ""
    start = max(0, digit.end() - _BEFORE)
    window = to_latex(text[start : digit.end() + _AFTER])
    if "base" in window:
        window = _SPOKEN_BASE.sub(r"_{\3}\1", window)
    has_latex = "\\" in window or "^" in window
    if has_latex:
        window = _UNIT_POWER.sub(r"\1", window)
    # Only the last few numbers matter, and without LaTeX they start at a word shortly before the end.
    near_end = 0 if has_latex else window.rfind(" ", 0, max(0, digit.end() - start - 60)) + 1
    numbers = list(_NUMBER.finditer(window, near_end))
    if not numbers or (start and numbers[-1].start() < 2):  # the window may have cut the number itself
        return ""
    last = numbers[-1]
    begins, ends = _formula_around(window, last, equation, marked)
    answer = window[begins:ends].replace("&=", "=").strip()
    if _NO_RESULT.search(window, max(0, begins - 80), begins):
        return ""
    earlier = [number for number in numbers if number.end() <= begins]
    if not earlier:
        return answer
    if window[earlier[-1].end() : begins] in (",", "{,}"):  # a decimal comma or a list, and never its tail alone
        return window[earlier[-1].start() : ends]
    gap = window[earlier[-1].end() : begins].lstrip("}")
    if len(gap) > _AFTER or not _MAY_JOIN.search(gap):
        return answer
    rival_begins, rival_ends = _formula_around(window, earlier[-1], equation, marked)
    gap = re.sub(r"\\[()]", "$", window[rival_ends:begins])
    # "In 2020, 15 people came" is not a list; "4, 5, 6 apples" and a closing "5, 6" are.
    ends_here = not re.search(r"\w", window[ends:])
    third = len(earlier) > 1 and _LISTS_ANOTHER.fullmatch(window, earlier[-2].end(), earlier[-1].start())
    is_list = (_LISTS_ANOTHER.fullmatch(gap) and (ends_here or third)) or (gap == " and " and third)
    is_range = gap.lstrip("$").startswith(" and") and window[:rival_begins].rstrip("$").endswith("between ")
    is_pair = marked and ends_here and gap.strip("$") == " and "
    name = _NAMES_ANOTHER.fullmatch(gap)
    is_second_root = name and window[:rival_begins].replace(" ", "").endswith(f"{name[1]}=")
    if is_list or is_range or is_pair or is_second_root or _OFFERS_ANOTHER.fullmatch(gap):
        return together([window[rival_begins:rival_ends], answer])
    return answer


def _closing_formula(text: str, last_digit: int) -> str:
    r"""A formula without digits that the text ends on, as in "the area is $\pi$"."""
    tail = text[max(last_digit, len(text) - _BEFORE) :].rstrip(" .*\n")
    if not tail.endswith(("$", "\\)", "\\]")) or not (spans := maths_spans(tail)) or spans[-1][1] != len(tail):
        return ""
    formula = _DELIMITERS.sub("", tail[spans[-1][0] :]).strip()
    is_only_a_name = last_digit and formula.isalpha()
    return formula if not is_only_a_name and _CLOSING_FORMULA.search(tail, 0, spans[-1][0]) else ""


def _formula_around(text: str, number: re.Match[str], equation: bool, marked: bool) -> tuple[int, int]:
    r"""The span of the formula that `number` is a part of, or its own: the 8 of `\frac{3}{8}` is no answer."""
    for start, end in maths_spans(text):
        if start < number.end() <= end and start <= number.start():
            return _within_maths(text, (start, end), number, equation)
    return _bare_formula(text, number, equation, marked) or number.span()


def _within_maths(text: str, span: tuple[int, int], number: re.Match[str], equation: bool) -> tuple[int, int]:
    """The row of the maths at `span` that holds `number`, and of an equation only that side."""
    start, end = span
    if opening := _DELIMITERS.match(text[start:end]):
        start, end = start + len(opening[0]), end - len(opening[0])
    edges = _ROW_EDGE if _LAYOUT.search(text, start, end) and "matrix" not in text[start:end] else _LAYOUT
    for edge in list(edges.finditer(text, start, end)):
        if edge.end() <= number.start():
            start = edge.end()
        elif edge.start() >= number.end():
            end = min(end, edge.start())
    side = max(start, text.rfind("=", start, number.start()) + 1)
    is_nested = text.count("{", start, side) > text.count("}", start, side)
    is_system = re.search(r"=.*(?:,|\bor\b\W*|\band\b\W*)\s*\\?\w+ ?=$", text[start:side])
    if equation or is_nested or is_system or text[:side].endswith(("<=", ">=", " !=")):
        return start, end
    following = text.find("=", number.end(), end)
    return side + text.startswith("&", side), following if side > start and following > 0 else end


def _bare_formula(text: str, number: re.Match[str], equation: bool, marked: bool) -> tuple[int, int] | None:
    """Without delimiters, a formula reaches as far as operators join its pieces."""
    floor = max(text.rfind("\n", 0, number.start()) + 1, number.start() - _AFTER)
    before = text[max(0, number.start() - 20) : number.start()]
    is_apart = _STANDS_APART.search(before) and not _TOUCHES.match(text, number.end())
    if is_apart and not equation and not re.search(r"[(\[\\^]", text[floor : number.end()]):
        return None  # the usual case, which must be quick
    for found in _TUPLE.finditer(text, floor) if "," in text and ("(" in text or "[" in text) else ():
        inside = found[0][1:-1]
        is_remark = any(letters[1] for letters in _LETTERS.finditer(inside)) or re.fullmatch(r"\$?\d+,\d{3}", inside)
        if found.start() < number.start() < found.end() and not is_remark:
            return found.span()
    tokens = [token.span() for token in _TOKEN.finditer(text, floor)]
    inside_number = [index for index, (a, b) in enumerate(tokens) if a < number.end() and number.start() < b]
    if not inside_number:
        return None
    first, last = inside_number[0], inside_number[-1]

    def joins(left: int, right: int, added: int) -> bool:
        before, after = text[slice(*tokens[left])], text[slice(*tokens[right])]
        gap = text[tokens[left][1] : tokens[right][0]]
        if any(letters[1] for letters in _LETTERS.finditer(text[slice(*tokens[added])])) or before[-1] in ".,;:":
            return False
        if equation and gap.strip(" ") == "=":
            return True
        at_edge_of_bold = before.endswith("**") or after.startswith("**")
        return gap == " " and not at_edge_of_bold and bool(_ENDS_OPEN.search(before) or _STARTS_OPEN.match(after))

    while first and joins(first - 1, first, first - 1):
        first -= 1
    while last + 1 < len(tokens) and joins(last, last + 1, last + 1):
        last += 1
    start, end = min(tokens[first][0], number.start()), max(tokens[last][1], number.end())
    formula = text[start:end].rstrip(".,;:*-+/ ")
    if formula.startswith(("- ", "* ")) or any(letters[1] for letters in _LETTERS.finditer(formula)):
        return (start, end) if re.search(r"\\[a-zA-Z]|\^", formula) else None  # a bullet, or "5-year-old"
    is_formula = _ALGEBRA.search(formula) or "=" in formula or (marked and re.search(r"\d\)? ?[-+*] ?\(?\d", formula))
    return (start, max(start + len(formula), number.end())) if is_formula else None
