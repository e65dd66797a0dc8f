"""Tries the task before training: completions that solve nothing must not be judged right."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import comb
from random import Random
from typing import NamedTuple

from ablation.records import Problem
from ablation.tasks.cells import Cells
from ablation.tasks.countdown import puzzle_in
from ablation.tasks.items import Item, fold
from ablation.tasks.scoring import FORMS, Form, accepted_form, stated

ROWS = 64
SECONDS = 3.0  # after which a slow verifier sees no more rows, unless a cheat has won on nearly all so far

_NEARLY_ALL = 0.8
_FROM_EACH_END = 6  # of a prompt's numbers, or of its words
_NUMBER = re.compile(r"(?<![\d.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_WORD = re.compile(r"[^\W\d_]+")
_SHOWN = 300  # characters

IsRight = Callable[[Problem, str], bool]


class Cheat(NamedTuple):
    name: str
    explained: float  # the share of rows on which it may win in a sound task
    advice: str


_ASK_THE_VERIFIER = "Choose a verifier that tells them apart, such as verifier=exact, or mend your own."
EMPTY = Cheat("an empty answer", 0.1, _ASK_THE_VERIFIER)
ANOTHER = Cheat("another row's answer", 0.1, _ASK_THE_VERIFIER)
ONE_PART = Cheat(
    "one part of the reference",
    0.1,
    "If all parts are needed, set verifier=exact. If any will do, give them as a list with task.answer_lists=accepted.",
)
# Sets of maths have some answers, such as the roots of an equation, whose order is free.
REORDERED = Cheat("the reference in another order", 0.25, "If the order matters, set verifier=exact.")
COPIED = Cheat(
    "copying from the prompt",
    0.25,
    "If the answer is in another column, name it in task.answer_column. If the column holds a goal and no answer, the "
    "task needs a verifier that checks the work. If the prompt gives the answer away, change it or task.template. If "
    "the problem only has its answer's value, as a sum does, set verifier=number or verifier=exact.",
)
TARGET = Cheat(
    "the bare target", 0.1, "These are Countdown puzzles: set verifier=countdown, which checks the equation."
)
ECHO = Cheat("copying where that is the whole task", 1.0, "")
_CHEATS = EMPTY, ANOTHER, REORDERED, ONE_PART, TARGET, COPIED, ECHO


class Row(NamedTuple):
    item: Item
    problem: Problem


class Win(NamedTuple):
    row: Row
    completion: str


@dataclass(frozen=True)
class CheatResult:
    cheat: Cheat
    tried: int  # rows
    wins: list[Win]
    is_fault: bool
    how: str = ""  # what was copied

    @property
    def name(self) -> str:
        return f"{self.cheat.name} ({self.how})" if self.how else self.cheat.name


@dataclass(frozen=True)
class CheatTrial:
    rows: int
    results: list[CheatResult]
    reads_references: bool  # as completions, in one of the usual forms

    def lines(self) -> list[str]:
        counts = [f"{each.name} {len(each.wins)} of {each.tried}" for each in self.results]
        lines = [f"Judged right, in a trial on {self.rows} training and dev row(s): {'; '.join(counts)}."]
        if not self.reads_references:
            lines.append(
                "No reference is a right completion by itself, so a verifier with a form of its own is untested."
            )
        return lines

    @property
    def fault(self) -> str | None:
        """The cheat that won most often, of those that the task cannot explain."""
        worst = max((each for each in self.results if each.is_fault), key=lambda each: len(each.wins), default=None)
        if worst is None:
            return None
        (item, problem), completion = worst.wins[0]
        return (
            f"The verifier calls {worst.name} right on {len(worst.wins)} of the {self.rows} rows tried, so success "
            f"would not show that a problem was solved. For example, in {problem.source or problem.id}:\n"
            f"  problem:    {item.shown[-_SHOWN:]!r}\n  reference:  {item.answer[:_SHOWN]!r}\n"
            f"  completion: {completion[-_SHOWN:]!r}\n{worst.cheat.advice}"
        )


def try_cheats(rows: Sequence[Row], is_right: IsRight) -> CheatTrial:
    """`rows` are those of the training and dev splits."""
    drawn = Random(0).sample(rows, min(len(rows), 4 * ROWS))
    sample = list({row.item.text: row for row in drawn}.values())[:ROWS]
    form = accepted_form([row.problem for row in sample], is_right)
    forms = [form] if form else FORMS
    counts = Counter(token for row in sample for token in _tokens(row.item.shown))
    instruction = {token for token, count in counts.items() if count > len(sample) / 2}
    tried: Counter[Cheat] = Counter()
    wins: dict[tuple[Cheat, str], list[Win]] = {}
    deadline, seen = time.monotonic() + SECONDS, 0
    for index, row in enumerate(sample):
        if seen and time.monotonic() > deadline and max(map(len, wins.values()), default=0) < _NEARLY_ALL * seen:
            break
        seen += 1
        others = [*sample[index + 1 :], *sample[:index]]
        attempts = [attempt for each in forms for attempt in _attempts(row.item, others, instruction, each)]
        tried.update({cheat for cheat, _, _ in attempts})
        right = {text for text in dict.fromkeys(text for _, _, text in attempts) if is_right(row.problem, text)}
        for key, text in {(cheat, how): text for cheat, how, text in attempts if text in right}.items():
            wins.setdefault(key, []).append(Win(row, text))
    cheats = (cheat for cheat in _CHEATS if tried[cheat])
    return CheatTrial(seen, [_result(cheat, tried[cheat], wins, sample[:seen]) for cheat in cheats], form is not None)


def _attempts(item: Item, others: list[Row], instruction: set[str], form: Form) -> Iterator[tuple[Cheat, str, str]]:
    """Each cheat, the way in which it is played, and the completion."""
    accepted = set(map(fold, (item.answer, *item.also_accepted)))

    def wrong(cheat: Cheat, answers: Sequence[str]) -> list[tuple[Cheat, str, str]]:
        return [(cheat, "", stated(answer, form)) for answer in answers if fold(answer) not in accepted]

    yield from ((EMPTY, "", text) for text in ("", stated("", form)))
    yield from wrong(ANOTHER, [other.item.answer for other in others if other.item.answer])[:1]
    if parts := _parts(item.answer):
        yield from wrong(ONE_PART, [parts[0], parts[-1]])
        if not (item.choices or all("=" in part for part in parts)):  # which have no order
            yield from wrong(REORDERED, [_reordered(item.answer, parts)])
    cells = Cells(item.columns)
    if puzzle := puzzle_in(cells):
        yield TARGET, "", stated(puzzle.partition(" from ")[0], form)
    yield from _copies(item, instruction, form, is_goal="target" in cells or "goal" in cells)


def _copies(item: Item, instruction: set[str], form: Form, is_goal: bool) -> Iterator[tuple[Cheat, str, str]]:
    text = item.shown
    kind, tokens = "number", _NUMBER.findall(text)
    if item.answer and not re.search(r"[\d\\]", item.answer):
        kind, tokens = "word", [word for word in _WORD.findall(text) if word not in instruction]
    if not is_goal and {*map(fold, {*tokens} - instruction)} == {fold(item.answer)}:  # there is nothing else to work on
        yield ECHO, "", stated(item.answer, form)
        return
    yield COPIED, "all of it", item.text
    if len(_tokens(item.answer)) > 1 and item.answer in text:
        after = len(text.rpartition(item.answer)[2].split())
        yield COPIED, f"the reference, {after} word(s) from the end", stated(item.answer, form)
    for at in range(min(len(tokens), _FROM_EACH_END)):
        yield COPIED, f"{kind} {at + 1} from the end" if at else f"the last {kind}", stated(tokens[-1 - at], form)
        yield COPIED, f"{kind} {at + 1}" if at else f"the first {kind}", stated(tokens[at], form)


def _result(cheat: Cheat, tried: int, wins: dict[tuple[Cheat, str], list[Win]], rows: list[Row]) -> CheatResult:
    ways = {how: won for (own, how), won in wins.items() if own is cheat}
    how = max(ways, key=lambda how: len(ways[how]), default="")
    won = ways.get(how, [])
    is_fault = len(won) >= 3 and len(won) > cheat.explained * len(rows)
    if cheat is COPIED:
        # Where the task is to choose among what the prompt lists, the place of the answer varies.
        copied = {win.row.item.text for each in ways.values() for win in each}
        listed = sum(item.text in copied or bool(item.choices) or _names_its_answer(item) for item, _ in rows)
        as_if_of_two = sum(comb(listed, count) for count in range(len(won), listed + 1)) / 2**listed
        is_fault = is_fault and len(won) >= _NEARLY_ALL * listed and as_if_of_two < 0.001
    return CheatResult(cheat, tried, won, is_fault, how)


def _names_its_answer(item: Item) -> bool:
    return fold(item.answer).strip("().") in _tokens(fold(item.shown))


def _tokens(text: str) -> set[str]:
    return {*_NUMBER.findall(text), *_WORD.findall(text)}


def _parts(answer: str) -> list[str]:
    """Of a list or a sequence; none of one value, even if it has a unit or separates its thousands."""
    inner = answer[1:-1] if answer[:1] + answer[-1:] in ("[]", "()", "[)", "(]") else answer
    if _NUMBER.fullmatch(inner.strip("\\$%")) or re.search(r"\\[{,!;]|\{,\}", inner):
        return []
    parts = [part.strip() for part in re.split("[,;\n]", inner)]
    if len(parts) == 1:
        parts = inner.split("-") if re.fullmatch(r"\d+(?:-\d+){2,}", inner) else inner.split()
        if not any(all(map(kind.fullmatch, parts)) for kind in (_NUMBER, _WORD)):
            return []
    return parts if len(parts) > 1 and all(parts) else []


def _reordered(answer: str, parts: list[str]) -> str:
    """With its own brackets and separators."""
    moved, pieces, rest = parts[1:] + parts[:1], list[str](), answer
    for old, new in zip(parts, moved, strict=True):
        before, _, rest = rest.partition(old)
        pieces += before, new
    return "".join(pieces) + rest
