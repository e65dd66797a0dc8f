"""For short completions that must be one number and nothing else, unless they mark it."""

import re

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import read_answer, read_number
from ablation_verifiers.references import Answers, bare_reference, judge_against, plain_value, require_accepted
from ablation_verifiers.statements import stated_value
from ablation_verifiers.tags import after_thinking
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
        if mark := find_mark(text):
            given = read_answer(stated_value(mark))
        else:
            given = None if re.search(r"[^\W\d]|,$", text) else read_number(text)
        return Verdict.of(given.matches(expected)) if given else Verdict(Outcome.NO_ANSWER)
