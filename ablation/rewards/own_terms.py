"""Makes a term of a user's function: one that scores a completion, or one written for TRL, which scores a list."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsFloat

from ablation.config import Component, RunConfig
from ablation.errors import UsageError, require
from ablation.records import Problem
from ablation.rewards.terms import Answer, Round, Values
from ablation.rewards.trl_arguments import Dialect, row_of, trl_arguments

_OF_TRL = {"prompts", "completions", "completion_ids"}
_OF_ONE = {"completion", "length", "truncated", "outcome"}
_LARGEST = 1e18  # its square is still finite in fp32


class OwnTerm:
    """A function is given, by name, those of the offered values that its signature takes."""

    def __init__(self, option: Component, config: RunConfig, problems: Sequence[Problem]) -> None:
        self._config, self._problem_count, self._label = config, len(problems), f"The reward {option.target}"
        self._function = _callable(option)
        self._signature = inspect.signature(self._function)
        parameters = self._signature.parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in parameters}
        self._fixed = set(self._function.keywords) if isinstance(self._function, partial) else set()
        self.is_trls = bool(self._names & _OF_TRL or not self._names & _OF_ONE)
        is_chat = bool(problems) and not isinstance(problems[0].prompt, str)
        self.dialect = Dialect(is_chat if config.reward.as_messages is None else config.reward.as_messages)

    def takes(self, name: str) -> bool:
        return name not in self._fixed and (self._takes_all or name in self._names)

    def start(self, round_: Round, dialect: Dialect) -> Values | Awaitable[Values]:
        """An async function's values are still to be awaited."""
        answers = round_.answers
        if self.is_trls:
            results = [self._call(trl_arguments(round_, dialect, self._config, self._problem_count), answers[0])]
        else:
            results = [self._call(_values_of(answer), answer) for answer in answers]
        is_async = any(map(inspect.isawaitable, results))
        return self._awaited(results, answers) if is_async else self._checked(results, answers)

    def _call(self, offered: dict[str, Any], first: Answer) -> Any:
        given = {name: value for name, value in offered.items() if self.takes(name)}
        try:
            self._signature.bind(**given)
        except TypeError as error:
            raise UsageError(
                f"{self._label} cannot be called: {error}. It is offered {', '.join(sorted(offered))}."
            ) from None
        with self._blamed(first):
            result = self._function(**given)
            return list(result) if isinstance(result, Iterator) else result  # a generator raises as it is read

    async def _awaited(self, results: list[Any], answers: Sequence[Answer]) -> Values:
        async def settled(result: Any, first: Answer) -> Any:
            with self._blamed(first):
                return await result if inspect.isawaitable(result) else result

        return self._checked(await asyncio.gather(*map(settled, results, answers)), answers)

    @contextmanager
    def _blamed(self, first: Answer) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = "in the batch that starts with" if self.is_trls else "on"
            raise UsageError(
                f"{self._label} raised {error!r} {where} the completion {first.text[:200]!r} of {_place(first)}. "
                "Make it return a number for any text, or None where it does not apply."
            ) from error

    def _checked(self, results: list[Any], answers: Sequence[Answer]) -> Values:
        values = results[0] if self.is_trls else results
        values = values.tolist() if hasattr(values, "tolist") else values
        values = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else values
        count = f"{len(values)} value(s)" if isinstance(values, list) else f"a {type(values).__name__}"
        require(
            isinstance(values, list) and len(values) == len(answers),
            f"{self._label} returned {count} for {len(answers)} completions. Make it return a list with one for each.",
        )
        return [self._number(value, answer) for value, answer in zip(values, answers, strict=True)]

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


def _values_of(answer: Answer) -> dict[str, Any]:
    return {
        **row_of(answer.problem),
        "prompt": answer.problem.prompt,
        "completion": answer.text,
        "answer": answer.problem.answer,
        "length": len(answer.completion.tokens),
        "truncated": answer.completion.truncated,
        "outcome": answer.outcome,
    }


def _place(answer: Answer) -> str:
    return answer.problem.source or answer.problem.id
