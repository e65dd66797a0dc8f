"""For short completions that must be one number and nothing else, unless they mark it."""

import re

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import read_answer, read_number
from ablation_verifiers.references import Answers, bare_reference, judge_against, plain_value, require_accepted
from ablation_verifiers.statements import stated_value
from ablation_verifiers.tags import after_thinking
from ablation_verifiers.units import has_other_unit
from ablation_verifiers.verdict import Outcome, Verdict


class NumberVerifier:
    def __call__(self, *, completion: str, answer: Answers) -> Verdict:
        return judge_against(answer, lambda reference: self._judge(completion, reference))

    def read_reference(self, answer: str) -> str:
        bare = bare_reference(answer)
        if not read_number(bare):
            raise ValueError(f"{bare[:60]!r} is not a number; for expressions use verifier=math")
        return bare

    def check_reference(self, answer: str) -> None:
        value = plain_value(answer)
        require_accepted(self._judge(f"\\boxed{{{value}}}", answer), answer, value, "leave only the number")

    def _judge(self, completion: str, answer: str) -> Verdict:
        expected = read_number(answer.strip())
        if not expected:
            return Verdict(Outcome.ERROR, f"the reference {answer!r} is not a number")
        text = after_thinking(completion).strip()
        mark = find_mark(text)
        final = stated_value(mark) if mark else text
        given = read_answer(final) if mark or not re.search(r"[^\W\d]|,$", text) else None
        if not given:
            return Verdict(Outcome.NO_ANSWER)
        return Verdict.of(given.matches(expected) and not has_other_unit(completion, final, answer))
