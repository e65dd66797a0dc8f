"""Makes a term of a user's function: one that scores a completion, or one written for TRL, which scores a list."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, SupportsFloat

from ablation.config import Component, RunConfig
from ablation.errors import UsageError, require
from ablation.records import Problem
from ablation.rewards.terms import Answer, Round
from ablation.rewards.watched_messages import WatchedMessages
from ablation.tasks.prompts import as_dicts

_OF_TRL = {"prompts", "completions", "completion_ids"}
_OF_ONE = {"completion", "length", "truncated", "outcome"}
_LARGEST = 1e18  # its square is still finite in fp32


class OwnTerm:
    """A function is given, by name, those of the offered values that its signature takes."""

    def __init__(self, option: Component, config: RunConfig) -> None:
        self._config, self._label = config, f"The reward {option.target}"
        self._function = _callable(option)
        self._signature = inspect.signature(self._function)
        parameters = self._signature.parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in parameters}
        self._fixed = set(self._function.keywords) if isinstance(self._function, partial) else set()
        self._is_trls = bool(self._names & _OF_TRL or not self._names & _OF_ONE)
        self._as_messages = config.reward.as_messages
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, round_: Round) -> list[float | None]:
        answers = round_.answers
        if self._is_trls:
            values = self._call(self._lists(round_), answers[0])
        else:
            values = [self._call(_values_of(answer), answer) for answer in answers]
        values = values.tolist() if hasattr(values, "tolist") else values
        values = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else values
        count = f"{len(values)} value(s)" if isinstance(values, list) else f"a {type(values).__name__}"
        require(
            isinstance(values, list) and len(values) == len(answers),
            f"{self._label} returned {count} for {len(answers)} completions. Make it return a list with one for each.",
        )
        return [self._number(value, answer) for value, answer in zip(values, answers, strict=True)]

    def try_on(self, round_: Round) -> None:
        """Raises UsageError if it cannot score these made-up answers.

        A function for TRL expects text or messages by its author's data set. It keeps the form that it can read.
        """
        try:
            self(round_)
        except UsageError as error:
            is_of_form = isinstance(error.__cause__, TypeError | AttributeError | IndexError)
            if not (self._is_trls and is_of_form and self._as_messages is None):
                raise
            self._as_messages = isinstance(round_.answers[0].problem.prompt, str)
            try:
                self(round_)
            except UsageError as second:
                raise (error if second.__cause__ else second) from error.__cause__
        if self._mistakes_messages_for_text(round_):
            self._as_messages = False
            try:
                self(round_)
            except UsageError:
                self._as_messages = None

    def close(self) -> None:
        if self._loop:
            self._loop.close()

    def _mistakes_messages_for_text(self, round_: Round) -> bool:
        if not self._is_trls or self._as_messages is not None or isinstance(round_.answers[0].problem.prompt, str):
            return False
        offered = self._lists(round_)
        watched = [WatchedMessages(messages) for messages in offered["completions"]]
        self._call(offered | {"completions": watched}, round_.answers[0])
        return any(each.used_whole for each in watched) and not any(each.opened for each in watched)

    def _lists(self, round_: Round) -> dict[str, Any]:
        from transformers import TrainerState

        answers, updates = round_.answers, self._config.objective.updates
        as_messages = not isinstance(answers[0].problem.prompt, str) if self._as_messages is None else self._as_messages
        rows = [_columns(answer.problem) for answer in answers]
        columns = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        steps = self._config.budget.steps or 0
        return {name: values for name, values in columns.items() if name not in ("prompt", "completion")} | {
            "prompts": [_prompt(answer.problem, as_messages) for answer in answers],
            "completions": [[{"role": "assistant", "content": a.text}] if as_messages else a.text for a in answers],
            "completion_ids": [list(answer.completion.tokens) for answer in answers],
            "trainer_state": TrainerState(global_step=round_.step * updates, max_steps=steps * updates),
            "log_metric": lambda name, value: round_.logged.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: None,
        }

    def _call(self, offered: dict[str, Any], first: Answer) -> Any:
        given = {name: offered[name] for name in offered.keys() - self._fixed if self._takes_all or name in self._names}
        try:
            self._signature.bind(**given)
        except TypeError as error:
            raise UsageError(
                f"{self._label} cannot be called: {error}. It is offered {', '.join(sorted(offered))}."
            ) from None
        try:
            result = self._function(**given)
            if inspect.isawaitable(result):
                self._loop = self._loop or asyncio.new_event_loop()  # one for the run, since clients bind to it
                return self._loop.run_until_complete(result)
        except Exception as error:
            where = "in the batch that starts with" if self._is_trls else "on"
            raise UsageError(
                f"{self._label} raised {error!r} {where} the completion {first.text[:200]!r} of {_place(first)}. "
                "Make it return a number for any text, or None where it does not apply."
            ) from error
        return result

    def _number(self, value: object, answer: Answer) -> float | None:
        try:
            if value is None or (isinstance(value, SupportsFloat) and abs(float(value)) < _LARGEST):
                return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise UsageError(
            f"{self._label} returned {str(value)[:60]} for the completion {answer.text[:200]!r} of {_place(answer)}. "
            "Make it return a finite number, or None where it does not apply."
        )


def _callable(option: Component) -> Callable[..., Any]:
    """A class, or a function that takes no completion, is called once with the option's keys to make the term."""
    target = option.resolve()
    require(callable(target), f"The reward {option.target} is not a function or a class.")
    parameters = inspect.signature(target).parameters.values()
    scores = any(each.name in _OF_TRL | _OF_ONE or each.kind is each.VAR_KEYWORD for each in parameters)
    if scores and not inspect.isclass(target):
        return partial(target, **option.options) if option.options else target
    forms = (
        "A reward takes `completion`, or `completions` as in TRL. To give keys to a function that makes one, write "
        f"its entry as {{_target_:{option.target},KEY:VALUE}}."
    )
    try:
        made = target(**option.options)
    except Exception as error:
        raise UsageError(f"Cannot make a reward of {option.target}: {error}. {forms}") from error
    require(callable(made), f"{option.target} takes no completion, and makes no function that does. {forms}")
    return made


def _columns(problem: Problem) -> Mapping[str, Any]:
    """Copies, since a function may change what it is given."""
    return {"answer": problem.answer, "solution": problem.answer} | deepcopy(problem.columns)


def _values_of(answer: Answer) -> dict[str, Any]:
    return {
        **_columns(answer.problem),
        "prompt": answer.problem.prompt,
        "completion": answer.text,
        "answer": answer.problem.answer,
        "length": len(answer.completion.tokens),
        "truncated": answer.completion.truncated,
        "outcome": answer.outcome,
    }


def _prompt(problem: Problem, as_messages: bool) -> str | Sequence[dict[str, str]]:
    if isinstance(problem.prompt, str):
        return [{"role": "user", "content": problem.prompt}] if as_messages else problem.prompt
    if as_messages:
        return as_dicts(problem.prompt)
    return next(turn.content for turn in reversed(problem.prompt) if turn.role != "assistant")


def _place(answer: Answer) -> str:
    return answer.problem.source or answer.problem.id
