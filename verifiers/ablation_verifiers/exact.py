"""For answers that are text."""

import re
import unicodedata

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import read_number, without_bracketed_unit, without_fonts
from ablation_verifiers.references import (
    Answers,
    bare_reference,
    box_or_hashes,
    judge_against,
    marked_reference,
    require_accepted,
)
from ablation_verifiers.statements import stated_words
from ablation_verifiers.tags import after_thinking, tagged_answers
from ablation_verifiers.verdict import Outcome, Verdict

_TAG = re.compile(r"</?(?:think|thinking|thought|reasoning|answer)>", re.IGNORECASE)
_LOOKS_MARKED = re.compile(
    rf"answer|答|故选|^[*_}}]|^(?:step|part|case|method) |^\d\d?[.)] |{_TAG.pattern}", re.IGNORECASE
)


class ExactVerifier:
    """The marked answer, or else the whole completion, must be the reference but for spacing and a full stop."""

    def __init__(self, *, ignore_case: bool = True) -> None:
        self._ignore_case = ignore_case

    def __call__(self, *, completion: str, answer: Answers) -> Verdict:
        return judge_against(answer, lambda reference: self._judge(completion, reference))

    def read_reference(self, answer: str) -> str:
        return bare_reference(answer)

    def check_reference(self, answer: str) -> None:
        value = bare_reference(answer)
        require_accepted(self._judge(value, answer), answer, value, "give the text that a completion should match")

    def _judge(self, completion: str, answer: str) -> Verdict:
        marked = marked_reference(answer)
        expected = self._normalise(answer if marked is None else marked)
        if not expected:
            return Verdict(Outcome.ERROR, "the reference is blank")
        value = without_bracketed_unit(expected)
        accepted = {expected, value} if value != expected and read_number(value) else {expected}
        text = after_thinking(completion)
        mark = find_mark(text, words=True)
        given = [self._normalise(reading) for reading in (stated_words(mark) if mark else [text])]
        if accepted.intersection(given) or expected in map(self._normalise, _literal_readings(completion, expected)):
            return Verdict(Outcome.RIGHT)
        return Verdict(Outcome.WRONG if given[0] else Outcome.NO_ANSWER)

    def _normalise(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", without_fonts(text)).split())
        text = text.removesuffix(".") or text
        return text.casefold() if self._ignore_case else text


def _literal_readings(completion: str, reference: str) -> list[str]:
    """Where the reference's own text looks like a mark or like markup, the completion is also read as it stands."""
    if not _LOOKS_MARKED.search(reference):
        return []
    text = completion if _TAG.search(reference) else after_thinking(completion)
    if not _TAG.search(reference) and tagged_answers(text) is not None:
        return []
    marked = box_or_hashes(text)
    return [text if marked is None else marked]
