"""Finds what each function written for TRL can read, by calling it on made-up completions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ablation.errors import UsageError
from ablation.records import Problem
from ablation.rewards.made_up import WAYS, Encode, made_up, references
from ablation.rewards.own_terms import OwnTerm
from ablation.rewards.terms import Round, Values
from ablation.rewards.trl_arguments import Dialect, is_plain, marked

_LATE_STEP = 10**6
_OTHER_ANSWER = "987654321"

Result = Values | UsageError
# Calls each term in the dialect given, all together, since async functions may wait for each other.
Ask = Callable[[Round, Mapping[OwnTerm, Dialect]], Mapping[OwnTerm, Result]]


def choose_text_or_messages(terms: Sequence[OwnTerm], problems: Sequence[Problem], encode: Encode, ask: Ask) -> None:
    """Values cannot tell: a function that catches its errors gives 0 for a form that it cannot read, and for a
    completion that it does not like. But one that can read messages looks at their content.
    """
    answers = references(problems, encode)
    watches = {term: _Watch() for term in terms}
    watched = {term: Dialect(True, reply=watch.reply) for term, watch in watches.items()}
    on_messages = ask(Round(answers, 0), watched)
    # It may look only after a warm-up, or only if it could parse the solution.
    unread = {term: replace(watched[term], solution=marked) for term in terms if not watches[term].was_read}
    ask(Round(answers, _LATE_STEP), unread)
    on_text = ask(Round(answers, 0), dict.fromkeys(terms, Dialect(False)))
    for term in terms:
        messages = 4 if watches[term].was_read else min(2, _fitness(on_messages[term]))
        if messages != (text := _fitness(on_text[term])):
            term.dialect = replace(term.dialect, as_messages=messages > text)


def choose_solution(terms: Sequence[OwnTerm], problems: Sequence[Problem], encode: Encode, ask: Ask) -> None:
    """A function that parses LaTeX needs the reference marked, and one that compares text needs it bare."""
    problem = next((each for each in problems if not is_plain(each.answer)), problems[0])
    if "solution" in problem.columns or not problem.answer:
        return

    def matches(write: Callable[[str], str]) -> dict[OwnTerm, int]:
        """How many statements of the reference earn more against it than against another solution."""
        rows = [
            replace(problem, columns=problem.columns | {"solution": write(answer)})
            for answer in (problem.answer, _OTHER_ANSWER)
        ]
        answers = [made_up(row, problem.answer.join(way), encode) for row in rows for way in WAYS]
        results = ask(Round(answers, 0), {term: term.dialect for term in terms})
        return {term: _gains(result) for term, result in results.items()}

    if_bare, if_marked = matches(str), matches(marked)
    for term in terms:
        if if_bare[term] != if_marked[term] or if_marked[term] > 0:
            term.dialect = replace(term.dialect, solution=str if if_bare[term] > if_marked[term] else marked)


def _fitness(result: Result) -> int:
    """0: it failed on the form. 1: it did not apply. 3: it ran. 4: it responded to the completions."""
    if isinstance(result, UsageError):
        return 0 if isinstance(result.__cause__, TypeError | AttributeError | IndexError) else 3
    return 1 if set(result) == {None} else 3 if len(set(result)) == 1 else 4


def _gains(result: Result) -> int:
    if isinstance(result, UsageError):
        return -1
    pairs = zip(result[: len(WAYS)], result[len(WAYS) :], strict=True)
    return sum(own is not None and other is not None and own > other for own, other in pairs)


class _Watch:
    was_read = False

    def reply(self, **fields: str) -> dict[str, str]:
        message = _WatchedMessage(fields)
        message.watch = self
        return message


class _WatchedMessage(dict[str, str]):
    watch: _Watch

    def __getitem__(self, key: str) -> str:
        self.watch.was_read = True
        return super().__getitem__(key)

    def get(self, *arguments: Any) -> Any:
        self.watch.was_read = True
        return super().get(*arguments)

    def items(self) -> Any:  # by which it is copied, or sent to a server
        self.watch.was_read = True
        return super().items()
