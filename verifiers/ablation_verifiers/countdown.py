"""Countdown: an expression that uses each given number once must equal the target."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import undress
from ablation_verifiers.references import Answers, judge_against, require_accepted
from ablation_verifiers.remarks import without_remark
from ablation_verifiers.statements import statement_of
from ablation_verifiers.tags import after_thinking, tagged_answers
from ablation_verifiers.verdict import Outcome, Verdict

MAX_EXPRESSION_LENGTH = 200

_REFERENCE = re.compile(r"\s*(-?\d{1,18}) from (\d{1,18}(?:, *\d{1,18})+)\s*")
_LEAD_IN = re.compile(r"^[a-zA-Z' ,]{1,60}(?:\bis|:) ")
_NUMBER = re.compile(r"\W*\d+\W*")
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class CountdownVerifier:
    """The reference names the target and the numbers: `24 from 3, 4, 2`."""

    def __call__(self, *, completion: str, answer: Answers) -> Verdict:
        return judge_against(answer, lambda reference: self._judge(completion, reference))

    def read_reference(self, answer: str) -> str:
        if not _REFERENCE.fullmatch(answer):
            raise ValueError(f"{answer[:60]!r} does not name a target and numbers, as '24 from 3, 4, 2' does")
        return answer.strip()

    def check_reference(self, answer: str) -> None:
        """A puzzle holds no solution, so this checks that the shortest expression of its numbers can be right."""
        numbers = self.read_reference(answer).partition(" from ")[2]
        total = "+".join(map(str, _numbers(numbers)))
        if len(total) > MAX_EXPRESSION_LENGTH:
            fix = f"an expression may have {MAX_EXPRESSION_LENGTH} characters, so give fewer numbers"
            require_accepted(self._judge(total, answer), answer, total, fix)

    def _judge(self, completion: str, answer: str) -> Verdict:
        puzzle = _REFERENCE.fullmatch(answer)
        if not puzzle:
            return Verdict(Outcome.ERROR, f"the reference {answer!r} is not like '24 from 3, 4, 2'")
        expression = _expression(completion)
        try:
            # Parsed only to be walked below, never compiled or run.
            value = _value(ast.parse(expression, mode="eval").body)
        except (SyntaxError, ValueError):
            return Verdict(Outcome.NO_ANSWER)
        except ZeroDivisionError:
            return Verdict(Outcome.WRONG)
        return Verdict.of(value == int(puzzle[1]) and _numbers(expression) == _numbers(puzzle[2]))


def _expression(completion: str) -> str:
    """The marked answer, else the last line; without any `= 24`."""
    text = after_thinking(completion)
    mark = find_mark(text)
    if mark is None or (not mark.is_whole and _NUMBER.fullmatch(mark.text) and tagged_answers(text) is None):
        # "The answer is 24" only repeats the target.
        text = text.strip().rpartition("\n")[2].rpartition(":")[2]
    else:
        text = mark.text if mark.is_whole else without_remark(_LEAD_IN.sub("", statement_of(mark).line))
    if len(text) > MAX_EXPRESSION_LENGTH:
        return ""
    text = re.sub(r"^\d+ *=(?=.*\d *[^\d ])|= *-?\d+$", "", undress(text))
    text = re.sub(r"\\times|\\cdot|x", "*", text).replace(r"\div", "/")
    while _FRACTION.search(text):
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    return text.strip() if re.fullmatch(r"[0-9+\-*/() ]+", text) else ""


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("not arithmetic")


def _numbers(text: str) -> list[int]:
    return sorted(map(int, re.findall(r"\d+", text)))
