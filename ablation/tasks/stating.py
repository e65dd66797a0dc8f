"""Finds how a completion must state an answer for the study's verifier to read it."""

from collections.abc import Callable, Sequence

from ablation.records import Problem

# Around an answer, as the usual prompts ask for it.
FORMS = (
    ("\\boxed{", "}"),
    ("", ""),
    ("<answer>", "</answer>"),
    ("<think>\nLet me see.\n</think>\n<answer>\n", "\n</answer>"),
    ("#### ", ""),
    ("Answer: ", ""),
    ("The answer is ", "."),
)
_ROWS = 3

Form = tuple[str, str]


def stated(answer: str, form: Form) -> str:
    return answer.join(form)


def accepted_form(problems: Sequence[Problem], is_right: Callable[[Problem, str], bool]) -> Form | None:
    """The first in which a reference is judged right. There is none if references are no answers, as Countdown's."""
    answered = [problem for problem in problems[:_ROWS] if problem.answer]
    return next((form for form in FORMS if any(is_right(each, stated(each.answer, form)) for each in answered)), None)
