"""The maths verifier: the final answer must have exactly the reference's value."""

import math
import re
from functools import lru_cache

from ablation_verifiers.extraction import bare_reference, final_answer, marked_answer
from ablation_verifiers.latex import compare_latex, stop_workers
from ablation_verifiers.notation import MAX_ANSWER_LENGTH, Number, read_number, undress, without_fonts, without_unit
from ablation_verifiers.verdict import Outcome, Verdict

_ASSIGNMENT = re.compile(r"^\$?[a-zA-Z]\s*=\s*")
_ALTERNATIVES = re.compile(r"\b(?:or|and)\b|[,;]|\\pm|\\mp|^[^\\]*\d \d")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,} [^\W\d_]{2,}")
_WORD_FIRST = re.compile(r"(?!sin|cos|tan|log|exp|sqrt)[^\W\d_]{3,}\W? [-$]?\d.*")
_ACCOUNTING = re.compile(r"\(\$?\d+(?:\.\d+)?\)|[\d.,]+-")
_CLOCK = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[ap]\.?m)?|\d{1,2} ?[ap]\.?m", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d\b.*|\d\d?([/.])\d\d?\1\d{2,4}|\d\d?-[A-Z][a-z]{2}(?:-\d+)?")


class MathVerifier:
    def __init__(self, *, seconds: float = 0.7) -> None:
        """`seconds` is the processor time that one comparison of LaTeX may take."""
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
        self._seconds = seconds

    def __call__(self, *, completion: str, answer: str) -> Verdict:
        try:
            reference, expected = _reference(answer)
        except ValueError as error:
            return Verdict(Outcome.ERROR, f"the reference {error}")
        final = final_answer(completion)
        given = read_number(_ASSIGNMENT.sub("", final))
        if given and expected:
            return Verdict.of(given.matches(expected))
        final = undress(final)
        words = without_fonts(final)
        if not re.search(r"\w", words):
            return Verdict(Outcome.NO_ANSWER)
        if _spelling(final) == _spelling(reference):
            return Verdict(Outcome.RIGHT)
        if expected and (_ALTERNATIVES.search(re.sub(r"\(.*\)|,\d{3}", "", words)) or _WORDS.fullmatch(words)):
            return Verdict(Outcome.NO_ANSWER)
        if not expected and _is_text(reference):
            return Verdict(Outcome.WRONG)
        verdict = compare_latex(_for_parser(reference, expected), _for_parser(final, given), self._seconds)
        if verdict == Verdict(Outcome.ERROR):
            return Verdict(Outcome.ERROR, f"the reference {reference!r} cannot be read as maths")
        return verdict

    def read_reference(self, answer: str) -> str:
        """The final answer in a reference, which may be a worked solution. ValueError says why there is none."""
        _reference(answer)
        return bare_reference(answer)

    def check_reference(self, answer: str) -> None:
        """The slow half of reading a reference: LaTeX must parse."""
        reference, expected = _reference(answer)
        if expected or _is_text(reference):
            return
        verdict = compare_latex(_for_parser(reference, None), None, self._seconds)
        if verdict.outcome == Outcome.ERROR:
            raise ValueError(f"{answer!r} cannot be read as maths. {verdict.detail}".strip())

    def close(self) -> None:
        stop_workers()


def verify(*, completion: str, answer: str | float) -> Verdict:
    """Whether the final answer of `completion` has the value of `answer`."""
    return MathVerifier()(completion=completion, answer=str(answer))


@lru_cache(maxsize=1024)
def _reference(answer: str) -> tuple[str, Number | None]:
    bare = bare_reference(answer)
    if number := read_number(bare):
        return bare, number
    shown = repr(bare if len(bare) <= 60 else f"{bare[:60]}...")
    if len(bare) > MAX_ANSWER_LENGTH or (
        marked_answer(answer) is None and "\\text" not in bare and _PROSE.search(bare)
    ):
        raise ValueError(f"{shown} is prose: mark its final answer with #### or \\boxed{{}}, or use verifier=exact")
    if _ACCOUNTING.fullmatch(bare):
        raise ValueError(f"{shown} may be a spreadsheet's negative number: write it with a minus sign in front")
    if _WORD_FIRST.fullmatch(bare):
        raise ValueError(f"{shown} has a word before its number: remove the word, or use verifier=exact")
    if _DATE.fullmatch(bare):
        raise ValueError(
            f"{shown} is a date, perhaps made by a spreadsheet out of a fraction; for dates use verifier=exact"
        )
    reference = undress(bare)
    braces = re.sub(r"\\[{}]", "", reference)
    if not re.search(r"\w", reference) or braces.count("{") != braces.count("}"):
        raise ValueError(f"{shown} cannot be read as maths")
    return reference, None


def _is_text(reference: str) -> bool:
    """Words and times of day are compared as text: as maths, "listen" would equal "silent"."""
    words = without_fonts(reference)
    is_product = words == reference and len(words) == 2 and words.islower() and words != "no"
    return bool((_WORDS.fullmatch(words) and not is_product) or _CLOCK.fullmatch(words))


def _spelling(text: str) -> str:
    words = without_fonts(text).rstrip(".")
    if choice := re.fullmatch(r"\(([A-Z])\)", words):
        return choice[1]
    return re.sub(r"[ .]", "", words.casefold()) if _is_text(words) else words


def _for_parser(text: str, number: Number | None) -> str:
    if number is None:
        return without_unit(text)
    value = number.value / 100 if number.percent else number.value
    assignment = _ASSIGNMENT.match(text)
    return f"{assignment[0] if assignment else ''}\\frac{{{value.numerator}}}{{{value.denominator}}}"
