"""For short completions that must be one number and nothing else."""

import re

from ablation_verifiers.extraction import bare_reference
from ablation_verifiers.notation import read_number
from ablation_verifiers.verdict import Outcome, Verdict


class NumberVerifier:
    def __call__(self, *, completion: str, answer: str) -> Verdict:
        expected = read_number(answer.strip())
        if not expected:
            return Verdict(Outcome.ERROR, f"the reference {answer!r} is not a number")
        text = completion.strip()
        given = None if re.search(r"[^\W\d]|,$", text) else read_number(text)
        return Verdict.of(given.matches(expected)) if given else Verdict(Outcome.NO_ANSWER)

    def read_reference(self, answer: str) -> str:
        bare = bare_reference(answer)
        if not read_number(bare):
            raise ValueError(f"{bare[:60]!r} is not a number; for expressions use verifier=math")
        return bare
