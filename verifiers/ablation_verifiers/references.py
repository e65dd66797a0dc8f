"""Reads reference answers, which may be worked solutions, and checks that a verifier accepts them."""

import re
from collections.abc import Callable, Sequence

from ablation_verifiers.announcements import announced_answer
from ablation_verifiers.boxes import boxed_answer
from ablation_verifiers.marks import Mark
from ablation_verifiers.notation import MAX_ANSWER_LENGTH, SCALES, read_number, undress, without_fonts
from ablation_verifiers.prose import FUNCTIONS
from ablation_verifiers.statements import stated_value
from ablation_verifiers.tags import after_thinking, tagged_answers
from ablation_verifiers.units import with_unit
from ablation_verifiers.verdict import Outcome, Verdict

Answers = str | Sequence[str]

_SPREADSHEET_ERRORS = {f"#{name}{stop}" for name in ("REF", "VALUE", "NUM", "NAME", "DIV/0") for stop in "!?"}
_MISSING = {"N/A", "#N/A", "<NA>", "NAN", "NULL", *_SPREADSHEET_ERRORS}
# On purpose this shares nothing with `read_number`: it is the second opinion that the self-check needs.
_ANNOTATED_NUMBER = re.compile(
    r"(-?\d[\d,]*(?:\.\d+)?(?:/\d+)?)(?<!,)([\s,;:(\[][^\d\\=+*^!]*[^\W\d_]{3}[^\d\\=+*^!]*)"
)
_PART_OF_THE_VALUE = re.compile(
    rf"\b(?:{FUNCTIONS}|{'|'.join(SCALES)}|or|and|not|least|most|squared|cubed|factorial|half|halves|thirds?|\w+ths?"
    r"|abcd?|[b-df-hj-np-tv-z]{3,})\b",
    re.IGNORECASE,
)
# Of a completion's outcomes against several accepted answers, the first here speaks for all.
PRECEDENCE = (Outcome.RIGHT, Outcome.ERROR, Outcome.TIMEOUT, Outcome.WRONG, Outcome.NO_ANSWER)


def judge_against(answers: Answers, judge: Callable[[str], Verdict]) -> Verdict:
    """Right if any accepted answer is. A string is one answer, even if it looks like a list: `[2, 5]`."""
    if not isinstance(answers, list | tuple):
        return judge(str(answers))
    verdicts = []
    for answer in answers:
        verdicts.append(judge(str(answer)))
        if verdicts[-1].correct:
            break
    empty = Verdict(Outcome.ERROR, "the list of accepted answers is empty")
    return min(verdicts, key=lambda verdict: PRECEDENCE.index(verdict.outcome), default=empty)


def bare_reference(answer: str) -> str:
    """A reference without the worked solution around it. ValueError says why there is none."""
    marked = marked_reference(answer)
    bare = answer.strip() if marked is None else marked
    if not bare:
        raise ValueError("is blank" if marked is None else "has an empty or unclosed \\boxed{}, <answer> or ####")
    if bare.upper() in _MISSING:
        raise ValueError(f"{bare!r} marks a missing value")
    return bare


def marked_reference(answer: str) -> str | None:
    """What a solution marks as its answer, or None.

    Unlike in a completion, `Answer:` counts only in tags or after thinking: elsewhere it may be the reference's text.
    """
    if "</" not in answer:
        return box_or_hashes(answer)
    text = after_thinking(answer).strip()
    has_thinking = text != answer.strip() and bool(text)
    tagged = tagged_answers(text)
    if tagged is not None:
        text = ", ".join(content.strip() for content in tagged)
    marked = box_or_hashes(text)
    if marked is not None:
        return marked
    if (has_thinking or tagged is not None) and (announced := announced_reference(text)):
        return announced
    if tagged is not None:
        return text
    in_thinking = box_or_hashes(answer) if text != answer.strip() else None
    return text if has_thinking and (in_thinking is None or len(text.split()) < 3) else in_thinking


def announced_reference(solution: str) -> str:
    """The answer of a solution that ends on `Answer: 18` or "The answer is 18"; empty if it does not."""
    said = announced_answer(solution, words=True)
    if said is None:
        return ""
    return (stated_reference(said) if re.search(r"[\d\\]", said) else said).strip("*. ")


def stated_reference(sentence: str) -> str:
    """The value that `sentence` states. It keeps a known unit, with which an answer's may conflict."""
    value = stated_value(Mark(sentence), equation=True)
    number, quantity = read_number(value), with_unit(value, sentence)
    return quantity if number and read_number(quantity) == number else value


def plain_value(reference: str) -> str:
    """What a right completion would give: the 17 of `17 (marbles)`, and otherwise the reference itself."""
    if len(reference) > 200 or reference.isdecimal():
        return reference
    annotated = _ANNOTATED_NUMBER.fullmatch(without_fonts(undress(reference)))
    return annotated[1] if annotated and not _PART_OF_THE_VALUE.search(annotated[2]) else reference


def require_accepted(verdict: Verdict, reference: str, value: str, fix: str) -> None:
    """Raise ValueError unless `verdict`, on the reference's own plain `value`, is right."""
    if not verdict.correct:
        cause = verdict.detail or f"it is judged {verdict.outcome.value}"
        raise ValueError(f"{reference[:60]!r} does not accept its own value {value[:60]!r} ({cause}): {fix}")


def box_or_hashes(text: str) -> str | None:
    """What the last box holds, else the line after the last `####`, whatever else `text` says."""
    if (boxed := boxed_answer(text, rivals=False)) is not None:
        return boxed
    if "####" not in text:
        return None
    line = text.rpartition("####")[2].lstrip(": \t\r\n").partition("\n")[0].partition("</")[0]
    return line.strip() if len(line) <= MAX_ANSWER_LENGTH else ""
