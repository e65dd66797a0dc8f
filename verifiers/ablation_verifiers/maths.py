"""The maths verifier: the final answer must have exactly the reference's value."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

from ablation_verifiers.announcements import without_headings
from ablation_verifiers.choice import chosen_letter, judge_selection, reference_letter, reference_letters
from ablation_verifiers.fallback import last_value
from ablation_verifiers.latex import compare_latex, stop_workers
from ablation_verifiers.lists import is_spaced, judge_list, reference_list, reference_sequence
from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import (
    MAX_ANSWER_LENGTH,
    Number,
    read_answer,
    read_number,
    undress,
    without_fonts,
    without_unit,
)
from ablation_verifiers.prose import first_word, has_digit
from ablation_verifiers.references import (
    Answers,
    announced_reference,
    bare_reference,
    box_or_hashes,
    judge_against,
    plain_value,
    require_accepted,
    stated_reference,
)
from ablation_verifiers.statements import predicate, stated_value, stated_words
from ablation_verifiers.tags import after_thinking
from ablation_verifiers.units import has_other_unit
from ablation_verifiers.verdict import Outcome, Verdict

_ASSIGNMENT = re.compile(r"^(?:\$|\\\()? ?[a-zA-Z](?:_(?:\w|\{\w+\}))?\s*=\s*")
_NAMED_SUBSCRIPT = re.compile(
    r"_ ?(?:\\(max|min)\b|(\{)? ?(?:\\(?:text|mathrm|operatorname) ?\{ ?([a-zA-Z ]+)\}"
    r"|\\(max|min|sup|inf)|\\rm ([a-z]+)) ?(?(2)\}))"
)
_LABELLED = re.compile(r"(?:\\(?:text|math)\w{0,2} ?\{ ?\(([A-E])\) ?\} ?|\(([A-E])\) )([-\d\\].*)")
_BARE_ROOT = re.compile(r"(?<![a-zA-Z\\])sqrt ?\(([^()]*)\)")
_BARE_NAME = re.compile(r"(?<![a-zA-Z\\])(?=(?:pi|sin|cos|tan|log|ln)(?![a-zA-Z]))")
_IN_A_BASE = re.compile(r"(-?[\dA-F.]+)_\{?(\d+)\}?")
_ALTERNATIVES = re.compile(r"\b(?:or|and)\b|[,;]|\\pm|\\mp")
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

    def __call__(self, *, completion: str, answer: Answers) -> Verdict:
        return judge_against(answer, lambda reference: self._judge(completion, reference))

    def read_reference(self, answer: str) -> str:
        """The final answer in a reference, which may be a worked solution. ValueError says why there is none."""
        _reference(answer)
        return _bare(answer)

    def check_reference(self, answer: str) -> None:
        """The slow half of reading a reference: LaTeX must parse, and its own plain value must be right."""
        reference, expected = _reference(answer)
        if not (expected or _is_text(reference) or reference_letter(reference) or _is_several(reference)):
            verdict = compare_latex(_for_parser(reference, None), None, self._seconds)
            if verdict.outcome == Outcome.ERROR:
                raise ValueError(f"{answer!r} cannot be read as maths. {verdict.detail}".strip())
        value = plain_value(_bare(answer))
        verdict = self._judge(f"\\boxed{{{value}}}", answer)
        if verdict.outcome != Outcome.TIMEOUT:
            require_accepted(verdict, answer, value, "leave only the value and a unit, as in '17 (marbles)'")

    def close(self) -> None:
        stop_workers()

    def _judge(self, completion: str, answer: str) -> Verdict:
        try:
            reference, expected = _reference(answer)
        except ValueError as error:
            return Verdict(Outcome.ERROR, f"the reference {error}")
        if not expected and (letter := reference_letter(reference)):
            return self._judge_letter(completion, letter)
        if not expected and (letters := _selection(reference)):
            return judge_selection(completion, letters)
        if " " in reference and (sequence := reference_sequence(reference)):
            verdict = judge_list(completion, sequence)
            if verdict or not expected:
                return verdict
        if not expected and (listed := reference_list(reference)):
            verdict = judge_list(completion, listed)
            # The parser may yet read a list of numbers that is given as formulas.
            is_numbers = all(isinstance(item, Number) for item in listed.items)
            if verdict.outcome != Outcome.NO_ANSWER or not is_numbers:
                return verdict
        if not expected and (labelled := _LABELLED.fullmatch(reference)):  # `(C) 18`: the letter, or else the value
            chosen = chosen_letter(completion)
            if chosen is None:
                return self._judge(completion, labelled[3])
            return Verdict.of(chosen == (labelled[1] or labelled[2])) if chosen else Verdict(Outcome.NO_ANSWER)
        if not expected and _is_text(reference):
            return _judge_words(completion, reference)
        if not expected and "\\text" in reference and _judge_words(completion, reference).correct:  # `\text{June 20}`
            return Verdict(Outcome.RIGHT)
        final = final_answer(completion, equation="=" in reference)
        verdict = self._compare(final, reference, expected)
        return Verdict(Outcome.WRONG) if verdict and has_other_unit(completion, final, _bare(answer)) else verdict

    def _judge_letter(self, completion: str, letter: str) -> Verdict:
        if chosen := chosen_letter(completion):
            return Verdict.of(chosen == letter)
        # The letter may be a variable, as in `x_1 = R`.
        final = final_answer(completion) if chosen is None else ""
        is_formula = re.search(r"[\d\\]", final) and not first_word(without_fonts(final))
        if is_formula and read_number(final):
            return Verdict(Outcome.WRONG)
        return self._compare(final, letter, None) if is_formula else Verdict(Outcome.NO_ANSWER)

    def _compare(self, final: str, reference: str, expected: Number | None) -> Verdict:
        if len(final) > MAX_ANSWER_LENGTH:
            return Verdict(Outcome.NO_ANSWER)
        final = _with_plain_subscripts(final)
        if "(" in final and (labelled := _LABELLED.fullmatch(undress(final))):
            final = labelled[3]
        given = (read_answer if expected else read_number)(_ASSIGNMENT.sub("", final))
        if given and expected:
            return Verdict.of(given.matches(expected))
        if given and "=" not in final and (named := read_number(_ASSIGNMENT.sub("", reference))):
            return Verdict.of(given.matches(named))
        final = undress(final)
        words = without_fonts(final)
        if not re.search(r"\w", words):
            return Verdict(Outcome.NO_ANSWER)
        if _spelling(final) == _spelling(reference):
            return Verdict(Outcome.RIGHT)
        if (one := _IN_A_BASE.fullmatch(final)) and (other := _IN_A_BASE.fullmatch(reference)) and one[2] != other[2]:
            return Verdict(Outcome.WRONG)
        if expected and (_ALTERNATIVES.search(re.sub(r"\(.*\)|,\d{3}", "", words)) or _WORDS.fullmatch(words)):
            return Verdict(Outcome.NO_ANSWER)
        if not given and is_spaced(words):
            return Verdict(Outcome.NO_ANSWER)
        if not expected and is_spaced(reference):
            return Verdict(Outcome.WRONG)
        verdict = compare_latex(_for_parser(reference, expected), _for_parser(final, given), self._seconds)
        if verdict == Verdict(Outcome.ERROR):
            return Verdict(Outcome.ERROR, f"the reference {reference!r} cannot be read as maths")
        return verdict


def verify(*, completion: str, answer: str | float | Sequence[str | float]) -> Verdict:
    """Whether the final answer of `completion` has the value of `answer`, or of any one in a list or tuple."""
    answers = [str(accepted) for accepted in answer] if isinstance(answer, list | tuple) else str(answer)
    return MathVerifier()(completion=completion, answer=answers)


def _selection(reference: str) -> str | None:
    """The letters of a select-all reference. In brackets, `[C, A, B]` and `[F, T]` are lists whose order counts."""
    letters = reference_letters(reference)
    written = "".join(filter(str.isupper, reference))
    return letters if letters and ("[" not in reference or (written == letters and letters[-1] <= "J")) else None


def _is_several(reference: str) -> bool:
    return bool(_selection(reference) or reference_list(reference) or reference_sequence(reference))


def _judge_words(completion: str, reference: str) -> Verdict:
    readings = [undress(text) for text in _final_words(completion) if len(text) <= MAX_ANSWER_LENGTH]
    if _spelling(reference) in map(_spelling, readings):
        return Verdict(Outcome.RIGHT)
    has_answer = any(re.search(r"\w", without_fonts(text)) for text in readings)
    return Verdict(Outcome.WRONG if has_answer else Outcome.NO_ANSWER)


@lru_cache(maxsize=1024)
def _bare(answer: str) -> str:
    """A solution that gives its answer in a sentence is read too, since it cannot be maths as it stands."""
    bare = bare_reference(answer)
    if box_or_hashes(answer) is not None:
        return bare
    is_tagged_sentence = "</" in answer and bare.count(" ") > 2 and has_digit(bare) and first_word(bare)
    stated = is_tagged_sentence and stated_reference(bare)
    return announced_reference(bare) or stated or bare


@lru_cache(maxsize=1024)
def _reference(answer: str) -> tuple[str, Number | None]:
    bare = _bare(answer)
    if number := read_number(bare):
        return bare, number
    shown = repr(bare if len(bare) <= 60 else f"{bare[:60]}...")
    if len(bare) > MAX_ANSWER_LENGTH or (
        box_or_hashes(answer) is None and "\\text" not in bare and _PROSE.search(bare) and not reference_list(bare)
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
    reference = undress(_with_plain_subscripts(bare))
    braces = re.sub(r"\\[{}]", "", reference)
    if not re.search(r"\w", reference) or braces.count("{") != braces.count("}"):
        raise ValueError(f"{shown} cannot be read as maths")
    return reference, None


def _with_plain_subscripts(text: str) -> str:
    r"""`v_{\max}` and `v_\text{max}` as `v_{max}`, which the parser takes for a name."""
    if "_" not in text:
        return text
    return _NAMED_SUBSCRIPT.sub(lambda found: f"_{{{''.join(found[found.lastindex or 0].split())}}}", text)


def _is_text(reference: str) -> bool:
    """Words and times of day are compared as text: as maths, "listen" would equal "silent"."""
    words = without_fonts(reference)
    is_product = words == reference and len(words) == 2 and words.islower() and words != "no"
    return bool((_WORDS.fullmatch(words) and not is_product) or _CLOCK.fullmatch(words))


def _spelling(text: str) -> str:
    words = without_fonts(text).rstrip(".")
    if choice := re.fullmatch(r"\(([A-Z])\)", words):
        return choice[1]
    return re.sub(r"[ .]", "", words.casefold()) if _is_text(words) else re.sub(r", (?=\D)", ",", words)


def _for_parser(text: str, number: Number | None) -> str:
    if number is None:
        return _BARE_NAME.sub(r"\\", _BARE_ROOT.sub(r"\\sqrt{\1}", without_unit(text)))
    value = number.value / 100 if number.percent else number.value
    assignment = _ASSIGNMENT.match(text)
    return f"{assignment[0] if assignment else ''}\\frac{{{value.numerator}}}{{{value.denominator}}}"


def final_answer(completion: str, *, equation: bool = False) -> str:
    """The maths that `completion` gives as its answer; empty if it gives none.

    Where several answers are offered together, all are returned. With `equation`, one in prose keeps its left side.
    """
    text = after_thinking(completion)
    if mark := find_mark(text):
        return stated_value(mark, equation=equation)
    line = text.strip()
    if len(line) <= MAX_ANSWER_LENGTH and _is_one_formula(line):
        return line
    return last_value(without_headings(text), equation=equation)


def _final_words(completion: str) -> list[str]:
    """The readings of an answer that is words or a time of day. Unmarked, it is the whole text or ends it as LaTeX."""
    text = after_thinking(completion)
    mark = find_mark(text, words=True)
    if mark is None:
        return [text, last_value(text[-MAX_ANSWER_LENGTH:])]
    readings = stated_words(mark)
    return readings if mark.is_whole else [*readings, *map(predicate, readings[1:])]


def _is_one_formula(line: str) -> bool:
    r"""Whether the whole completion is LaTeX or algebra, such as `\pi` or `(x + 1)(x - 2)`."""
    return "\n" not in line and "=" not in line and bool(re.match(r"[^ ]*[\\(]|[a-z]\b", line)) and not first_word(line)
