"""For answers that are text."""

import unicodedata

from ablation_verifiers.extraction import bare_reference, marked_answer
from ablation_verifiers.notation import without_fonts
from ablation_verifiers.verdict import Outcome, Verdict


class ExactVerifier:
    """The marked answer, or else the whole completion, must be the reference but for spacing and a full stop."""

    def __init__(self, *, ignore_case: bool = True) -> None:
        self._ignore_case = ignore_case

    def __call__(self, *, completion: str, answer: str) -> Verdict:
        expected, given = self._normalise(answer), self._normalise(completion)
        if not expected:
            return Verdict(Outcome.ERROR, "the reference is blank")
        return Verdict.of(given == expected) if given else Verdict(Outcome.NO_ANSWER)

    def read_reference(self, answer: str) -> str:
        return bare_reference(answer)

    def _normalise(self, text: str) -> str:
        marked = marked_answer(text)
        text = without_fonts(text if marked is None else marked)
        text = " ".join(unicodedata.normalize("NFC", text).split())
        text = text.removesuffix(".") or text
        return text.casefold() if self._ignore_case else text
