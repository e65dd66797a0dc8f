"""Finds the last line that announces the answer: `Answer: 5`, `#### 5`, or "The answer is 5"."""

import re
from collections import deque
from typing import NamedTuple

from ablation_verifiers.hedges import CORRECTION, CORRECTS, OR
from ablation_verifiers.notation import MAX_ANSWER_LENGTH
from ablation_verifiers.prose import (
    BULLET,
    first_word,
    has_digit,
    hide_maths,
    is_sentence,
    leads_on,
    lines_of,
    starts_with_word,
)
from ablation_verifiers.remarks import before_remark, without_preamble, without_remark

_MAX_CANDIDATES = 40  # each costs a bounded time, and so do they all
_MAX_ANSWER_WORDS = 5
_REACH = 2 * MAX_ANSWER_LENGTH

_CANDIDATE = re.compile(r"####+|[Aa]ns(?:wers?\b|(?=:))|ANSWERS?\b|答案?|故选")
_COLON = re.compile(
    r"[*_}]*(?: \([^()\n]{1,30}\))?[*_ ]*(?:[:\N{FULLWIDTH COLON}=\N{EM DASH}]|-(?= [A-Z]\b)|(?P<heading>\r?\n))"
)
_VERB = re.compile(
    r"[*_]*(?: to (?:the|this|your) \w+)?,? (?:is|are|(?:would|should|must|will) be)\b[*_ ]*:?", re.IGNORECASE
)
_EARLIER_SENTENCES = re.compile(r"(?s:.*)(?:\n|[.!?]\s)")
_PLAIN_LEAD = re.compile(
    r"(?:\\text(?:bf)?|[\W\d_]|\b(?:so|thus|therefore|hence|here is|here's|the|my|our|final|correct|short|exact"
    r"|best|numerical|numeric|answer(?=:\W*$))\b)*+",
    re.IGNORECASE,
)
_SENTENCE_LEAD = re.compile(r"(?:^\W*|\b(?:the|my|our|final|correct|right|best)[*_ ]+)$", re.IGNORECASE)
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|suppos|assum|thought|maybe|perhaps|might|not\b|or\b|check|verif|confirm|explain|wrong"
    r"|incorrect|previous|first|initial|to (?:get|find))|n't",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    rf"(?:{CORRECTION}|^[^.\n]*\bbut\b)\D{{0,200}}\d|^[^.\n]* (?:times|plus|minus|by) \d[^.\n]* (?:is|equals|gives) \d"
    r"|^ *[\d$][^.,\n]{0,30} than\b",
    re.IGNORECASE,
)
_QUALIFIER = re.compile(r"\W*(?:not|either|between|at least|at most|(?:less|more|greater) than)\b", re.IGNORECASE)
_NUMBERING = (
    r"(?:\(?\d{1,2}(?:\.\d)?(?P<stop>[.):])|\d{1,2} [-\N{EN DASH}](?= [A-Z][a-z])|\d\.\d(?= [A-Z][a-z]+ )"
    r"|\d\ufe0f?\N{COMBINING ENCLOSING KEYCAP}"
    r"|\d(?= (?:Add|Subtract|Multiply|Divide|Solve|Find|Calculate|Compute|Determine|Count|Simplify)\b))"
)
_NUMBERED_HEADING = re.compile(rf"[ *]*{_NUMBERING}[ *]+(?![Oo]r\b)(?:.*[^\W\d_]{{2}}|\$.+\$|\\\()")
_SECTION_HEADING = re.compile(
    r"[ *]*(?:(?:step|part|case|method) \w{1,2}\b"
    r"|(?:check|verification|explanation|solution|conclusion|summary|notes?)\W*$)",
    re.IGNORECASE,
)
_HEADING_LINE = re.compile(r"^[ \t]{0,3}#{1,6}[ *]{1,9}(?:\(?\d{1,2}(?:[.):]|\.\d| -)|(?i:step)) .*", re.MULTILINE)
_STARTS_WORKING = re.compile(r"\W*(?:first|let|to|we|step)\b", re.IGNORECASE)
_NO_VALUE = re.compile(
    r"\W*(yes|no|true|false|none|unknown|undefined|impossible)[*.,! \r]*(?:$|\(|because|since)", re.IGNORECASE
)
_OR_BELOW = re.compile(rf"\W*{OR}\W*\w", re.IGNORECASE)
_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n")

_HAN = "[\u4e00-\u9fff]"
_CHINESE_LINE = re.compile(
    r"(?<!如果|假设|假如|检验|验证|检查|错误)(?<![若回解])(?<!错误的)"
    r"(?:答案\**(?:应该?)?(?:[是为选] ?:?|:)|答\**:|故选:?)[\s*]*"
    rf"(.*?)(?:[。\n]|$|(?:[,;] ?(?={_HAN})| ?\((?={_HAN}{{2}}))(?!或|也|但|可能))(?!\s*(?:或|也可能))"
)
_CHINESE_WORDS = re.compile(rf"\\text ?\{{ ?{_HAN}+\}}|{_HAN}+")
_CHINESE_PUNCTUATION = str.maketrans("\uff1a\uff0c\u3001\uff1b\uff08\uff09", ":,,;()")


class _Announcement(NamedTuple):
    said: str
    is_firm: bool = True  # "Without the discount, the answer is 90" is not: it yields to an earlier `Answer: 84`


def announced_answer(text: str, *, words: bool) -> str | None:
    """What the last announcement says, remarks and all. With `words` the answer may be words, and not only maths."""
    aside = None
    for found in reversed(deque(_CANDIDATE.finditer(text), _MAX_CANDIDATES)):
        read = _after_hashes if found[0][0] == "#" else _after_the_word if found[0].isascii() else _after_chinese
        announcement = read(text, found, words)
        if announcement and announcement.is_firm:
            if aside and _PLAIN_LEAD.fullmatch(announcement.said[:80].lower().partition("answer is")[0]):
                return announced_answer(announcement.said, words=words) or announcement.said  # it is announced twice
            heads_working = aside and len(without_remark(announcement.said[:_REACH]).split()) > _MAX_ANSWER_WORDS
            return aside if heads_working else announcement.said
        if announcement and aside is None:
            aside = announcement.said
    return aside


def without_headings(text: str) -> str:
    """`text` without its numbered Markdown headings, whose numbers are no answers."""
    return _HEADING_LINE.sub("", text) if "#" in text else text


def _after_hashes(text: str, hashes: re.Match[str], words: bool) -> _Announcement | None:
    return None if _is_heading(text, hashes.end(), words) else _Announcement(_said(text, *hashes.span(), words))


def _after_the_word(text: str, word: re.Match[str], words: bool) -> _Announcement | None:
    """What follows the word "answer", where that is a label or the subject of a sentence."""
    link = _COLON.match(text, word.end(), word.end() + 60) or _VERB.match(text, word.end(), word.end() + 60)
    if not link:
        return None
    lead = text[max(0, word.start() - 80) : word.start()]
    lead = lead[earlier.end() :] if (earlier := _EARLIER_SENTENCES.match(lead)) else lead
    has_colon, is_plain = link.re is _COLON, bool(_PLAIN_LEAD.fullmatch(lead))
    is_heading = has_colon and bool(link["heading"])
    is_final = lead.lower().endswith("final ")
    if not is_plain and (is_heading or _DOUBT.search(lead) or not _SENTENCE_LEAD.search(lead)):
        return None
    end = link.end() - is_heading
    said = _said(text, word.start() - len(lead) * is_plain, end, words)
    corrects = CORRECTS.search(text, max(0, word.start() - 80), word.start())
    if has_colon and (is_plain or is_final):
        return _Announcement(said, is_firm=bool(said or corrects))
    if not said or (not words and starts_with_word(without_preamble(said[:_REACH])) and not _QUALIFIER.match(said)):
        return None  # "The answer is correct"
    if not is_final and _GOES_ON.search(text[end : end + _REACH]):
        return None
    if "!" in said and "$" not in said:  # in a sentence, "9!" is no factorial
        said = re.sub(r"(?<=\d)!(?=[ *]|$)", ".", said, count=1)
    return _Announcement(said, is_firm=is_final or bool(corrects) or (is_plain and not words))


def _after_chinese(text: str, word: re.Match[str], words: bool) -> _Announcement | None:
    """The clause after 答案, 答 or 故选. Chinese has no spaces, so its words are cut out to leave the values."""
    start = max(0, word.start() - 3)
    line = _CHINESE_LINE.match(text[start : start + _REACH].translate(_CHINESE_PUNCTUATION), word.start() - start)
    if not line:
        return None
    said = line[1].strip("* ")
    if words:  # as it was written, since `exact` compares its punctuation
        said = text[start + line.start(1) : start + line.end(1)].strip("* ")
        letters = said.replace("选项", "").replace("和", ",").translate(_CHINESE_PUNCTUATION)
        is_choice = letters.isascii() and letters.isupper()
        return _Announcement(letters if is_choice else said, is_firm=is_choice or ":" in line[0])
    heads_working = said.startswith(("1. ", "首先", "先", "设")) or (
        "=" in said and "=" in text[start + line.end() :][:_REACH]
    )
    if heads_working:
        return None
    pieces = _CHINESE_WORDS.split(said.replace("负", "-").replace("万", "e4").replace("亿", "e8"))
    if said.count("$") > 1 and "\\text" in said:
        pieces = [piece.replace("$", "") for piece in pieces]
    values = [piece.lstrip(" ,*").rstrip(" ,.*(") for piece in pieces if any(map(str.isalnum, piece))]
    if not values:
        return None
    ends_on_it = not pieces[0] and not any(joint in said for joint in ("或", "和", "到", "至", "可能"))
    is_no_value = any(word in said for word in ("不", "大于", "小于", "分之"))
    return _Announcement("" if is_no_value else values[-1] if ends_on_it else ", ".join(values))


def _is_heading(text: str, start: int, words: bool) -> bool:
    line, _, below = text[start : start + _REACH].partition("\n")
    if numbered := _NUMBERED_HEADING.match(line):
        is_remark = numbered["stop"] == "." and line.rstrip().endswith(".") and not has_digit(below)
        return not is_remark and bool(below.strip() or not words)
    if not below.strip():
        return False
    is_title = not words and starts_with_word(without_preamble(line)) and not re.search(r"(?:\bis|[=:])\W+\d", line)
    return is_title or bool(_SECTION_HEADING.match(line))


def _said(text: str, start: int, end: int, words: bool) -> str:
    """The stretch that the announcement from `start` to `end` refers to."""
    rest = text[end : end + _REACH].partition("</")[0]
    # A brace after the label closes its `\text{`. Without one it is the answer's own.
    label, _, inside = text[max(0, end - 80) : end].rpartition("{")
    markup = ":*_ \t\r" + "}" * (label[-1:].isalpha() and "}" not in inside)
    line, _, below = rest.lstrip(markup).partition("\n")
    if not words and (no_value := _NO_VALUE.match(line)):  # what follows is a remark, and no working
        return no_value[1]
    if not line.strip():
        rest = BULLET.sub("", below).strip()
        line = rest.partition("\n")[0]
        stretch = _paragraph(rest)
    elif not below.strip():
        return line.strip() if len(line) <= MAX_ANSWER_LENGTH or first_word(line) is None else text[end:]
    else:
        rest = f"{line}\n{below}"
        line, following = [*lines_of(rest), ""][:2]
        stretch = f"{line} {following}" if _OR_BELOW.match(following) else line
    if words:
        return stretch
    value = before_remark(without_preamble(line))
    is_prose = starts_with_word(value) or re.match(r"\d[.)] [A-Z*]", line)
    if text[:start].strip():
        ends_on_no_value = not re.search(r"\d.*[^:]$|\d$|\$", line)
        heads_working = is_prose and (_STARTS_WORKING.match(line) or ends_on_no_value)
    elif text.startswith("#", start):
        heads_working = is_prose
    else:  # nothing comes before the label, as when a base model repeats the prompt's "Answer:"
        heads_working = is_prose or is_sentence(value) or leads_on(value) or re.search(r"\d.*=", value)
    if heads_working or (is_prose and len(_paragraph(rest)) > MAX_ANSWER_LENGTH):
        return text[end:].lstrip(markup + "\n")
    return _paragraph(rest) if is_prose else stretch


def _paragraph(text: str) -> str:
    end = _PARAGRAPH_END.search(hide_maths(text))
    return text[: end.start()] if end else text
