"""Completions that no model wrote, on which a reward is tried."""

from collections.abc import Callable, Sequence
from itertools import cycle

from ablation.records import Completion, Problem
from ablation.rewards.terms import Answer
from ablation.tasks.stating import FORMS

Encode = Callable[[str], Sequence[int]]

# To state an answer. Rewards for reasoning models want a box after a think block, which no verifier insists on.
WAYS = (*FORMS, ("<think>\nLet me see.\n</think>\n<answer>\n\\boxed{", "}\n</answer>"))


def made_up(problem: Problem, text: str, encode: Encode, score: float = 1.0, outcome: str = "right") -> Answer:
    return Answer(problem, Completion(tuple(encode(text)), truncated=False), text, score, outcome)


def references(problems: Sequence[Problem], encode: Encode) -> list[Answer]:
    """Each way once, on rows from all over the data, since a function may apply to some rows alone."""
    rows = cycle(problems[:: max(1, len(problems) // len(WAYS) - 1) | 1])  # an odd stride, for rows that alternate
    return [made_up(row, (row.answer or "0").join(way), encode) for way, row in zip(WAYS, rows, strict=False)]
