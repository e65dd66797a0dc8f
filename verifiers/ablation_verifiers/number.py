"""For short completions that should be one number and nothing else."""

import re
from fractions import Fraction

from ablation_verifiers.verdict import Outcome, Verdict


class NumberVerifier:
    def __call__(self, *, completion: str, answer: str) -> Verdict:
        match = re.fullmatch(r"\s*(-?\d{1,99}(?:\.\d{1,99})?)\.?\s*", completion)
        return Verdict.of(Fraction(match[1]) == Fraction(answer)) if match else Verdict(Outcome.NO_ANSWER)
