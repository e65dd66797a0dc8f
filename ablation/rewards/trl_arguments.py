"""What TRL's trainer hands a reward function, made of a round's answers."""

import os
import re
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from ablation.config import RunConfig
from ablation.records import Problem
from ablation.rewards.terms import Round
from ablation.tasks.prompts import as_dicts

_NUMBER_OR_WORDS = re.compile(r"-?\d+(,\d{3})*(\.\d+)?|[^\W\d_]*([ '-][^\W\d_]{2,})*")


def is_plain(answer: str) -> bool:
    return bool(_NUMBER_OR_WORDS.fullmatch(answer))


def marked(answer: str) -> str:
    """Math-Verify reads LaTeX only where it is marked. Elsewhere it takes a number, so `3\\sqrt{13}` would be 3."""
    return f"${' '.join(answer.split())}$"


def marked_unless_plain(answer: str) -> str:
    return answer if is_plain(answer) else marked(answer)


@dataclass(frozen=True)
class Dialect:
    """A function expects what its author's data set held."""

    as_messages: bool
    solution: Callable[[str], str] = marked_unless_plain  # writes the reference, where the data has no such column
    reply: Callable[..., dict[str, str]] = dict  # makes a completion's message


def trl_arguments(round_: Round, dialect: Dialect, config: RunConfig, problem_count: int) -> dict[str, Any]:
    answers, as_messages = round_.answers, dialect.as_messages
    rows = [row_of(answer.problem, dialect.solution) for answer in answers]
    names = {name for row in rows for name in row} - {"prompt", "completion"}
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [_prompt(answer.problem, as_messages) for answer in answers],
        "completions": [[dialect.reply(role="assistant", content=a.text)] if as_messages else a.text for a in answers],
        "completion_ids": [list(answer.completion.tokens) for answer in answers],
        "trainer_state": _trainer_state(round_.step, config, problem_count),
        "log_metric": lambda name, value: round_.logged.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: None,
    }


def row_of(problem: Problem, solution: Callable[[str], str] = str) -> dict[str, Any]:
    """Copies, since a function may change what it is given."""
    return {"answer": problem.answer, "solution": solution(problem.answer)} | deepcopy(problem.columns)


def _prompt(problem: Problem, as_messages: bool) -> str | list[dict[str, str]]:
    if isinstance(problem.prompt, str):
        return [{"role": "user", "content": problem.prompt}] if as_messages else problem.prompt
    if as_messages:
        return as_dicts(problem.prompt)
    return next(turn.content for turn in reversed(problem.prompt) if turn.role != "assistant")


def _trainer_state(step: int, config: RunConfig, problem_count: int) -> object:
    state = _DeferredState(
        global_step=step * config.objective.updates,
        max_steps=(config.budget.steps or 0) * config.objective.updates,
        epoch=step * config.sampling.prompts_per_step / max(1, problem_count),
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
    )
    return state.loaded() if "torch" in sys.modules else state


class _DeferredState:
    """Stands in for `TrainerState` at planning, since importing that imports torch."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def loaded(self) -> object:
        from transformers import TrainerState

        return TrainerState(**vars(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which `isinstance` asks for
        return type(self.loaded())
