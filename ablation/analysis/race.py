"""The rule of tuning: which runs an arm's candidates take next, and which of them it keeps.

Short runs rank the candidates, and find where the best lies. They flatter a rate that collapses later, so the leader
must then hold its place against a rival in whole runs. No result is kept between rounds: each replays the race.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from math import inf
from statistics import fmean
from typing import Any

import numpy as np

from ablation.stats.intervals import COLLAPSED, runs_under
from ablation.study.record.waves import DUEL_RUNS, DUEL_SEEDS, SHORT_RUNS

Values = dict[str, Any]  # of the tuned keys
Scores = Mapping[int, Sequence[float | None]]  # by candidate and then by seed; None is a run that failed

_TIES_OF_AN_IDLE_KEY = 3  # candidates with the very same score; two may have it by chance
_DIGITS = 3  # of a value past the edge


@dataclass(frozen=True, kw_only=True)
class RaceRound:
    """Runs are given as a candidate and the number of its seed. A round without any has chosen."""

    short: Sequence[tuple[int, int]] = ()
    whole: Sequence[tuple[int, int]] = ()
    beyond: Values | None = None  # a new candidate, which is numbered after the others
    chosen: int | None = None
    capped: bool = False  # the cap ended the race


@dataclass(frozen=True, kw_only=True)
class Race:
    candidates: Sequence[Values]
    short: Scores
    whole: Scores
    seeds: int  # the short runs of a candidate that is in contention
    margin: float  # a lead inside it is a tie
    left: int  # of the cap, in short runs
    barred: Sequence[Values] = field(default_factory=list)  # past the edge, and not valid

    def next_round(self) -> RaceRound:
        if not any(self.short.values()):
            return RaceRound(chosen=self._best_known())
        if not self.whole and (screening := self._screening()):
            return screening
        leader, duel = self._duels()
        if SHORT_RUNS * len(duel.whole) <= self.left:
            return duel
        has_fallen = leader in self.whole and self._late(leader) + self.margin < max(self._early.values())
        return RaceRound(chosen=self._best_known() if has_fallen else leader, capped=True)

    def _screening(self) -> RaceRound | None:
        """The grid grows, on one seed, until its best lies inside. Then the best and its neighbours get all seeds."""
        room = self.left - SHORT_RUNS * DUEL_RUNS
        first = max(self.short, key=lambda each: _known(self.short[each][0]))
        leaders = (self._ranked[0], first)
        contenders = dict.fromkeys(each for leader in leaders for each in (leader, *self._tried_next_to(leader)))
        lacking = [(each, seed) for each in contenders for seed in range(len(self.short[each]), self.seeds)]
        # The new candidate may contend too.
        if (values := self._next_beyond()) and len(lacking) + self.seeds <= room:
            return RaceRound(short=[(len(self.candidates), 0)], beyond=values)
        return RaceRound(short=lacking) if 0 < len(lacking) <= room else None

    def _next_beyond(self) -> Values | None:
        """An edge moves out while it is not clearly worse than the leader, unless the key has ceased to act there.

        If the leader does no better than such an edge, no peak has been found, and the others move until they collapse.
        """
        leader = self._ranked[0]
        # After the leader, the edge that has waited longest, so that one side cannot use up the cap.
        edges = {each: values for each in (leader, *sorted(self.short)) if (values := self._past_the_edge(each))}
        idle = {each for each in edges if self._is_idle(each, edges[each])}
        pairs = {each: self._on_shared_seeds(leader, each) for each in edges}
        close = {each for each, (best, own) in pairs.items() if own >= best - self.margin}
        standing = {each for each, pair in pairs.items() if min(pair) > -inf and not _collapsed(pair).any()}
        moving = (close | standing if close & idle else close) - idle
        return next((values for each, values in edges.items() if each in moving), None)

    def _is_idle(self, edge: int, beyond: Values) -> bool:
        """Values that score exactly alike are too small to act, unless they score nothing or everything."""
        score, own = self.short[edge][0], self.candidates[edge]
        ties = [scores[0] for scores in self.short.values()].count(score)
        is_upwards = any(type(value) is float and value > own[key] for key, value in beyond.items())
        return ties >= _TIES_OF_AN_IDLE_KEY and not (is_upwards and 0 < _known(score) < 1)

    def _on_shared_seeds(self, *candidates: int) -> list[float]:
        shared = min(len(self.short[each]) for each in candidates)
        return [_without_collapses(self.short[each][:shared]) for each in candidates]

    def _duels(self) -> tuple[int, RaceRound]:
        """A rival takes the lead only by winning on two seeds, and a new leader is challenged in its turn."""
        leader, *rivals = self._ranked
        while rivals:
            rival = rivals.pop(0)
            for seed in range(DUEL_SEEDS):
                if lacking := [(each, seed) for each in (leader, rival) if len(self.whole.get(each, ())) <= seed]:
                    return leader, RaceRound(whole=lacking)
                own, other = (_known(self.whole[each][seed]) for each in (leader, rival))
                if not other > own + self.margin:
                    break
            else:
                leader = rival
                if values := self._past_the_edge(leader):
                    return leader, RaceRound(whole=[(len(self.candidates), 0)], beyond=values)
                rivals.sort(key=lambda each: each in self.short)  # first, those that were added for whole runs alone
                continue
            # Both may have collapsed, and then a candidate that was only screened is better than either.
            # One whose short runs all failed has not been ruled out at all.
            if all(-inf < self._early[each] <= self._late(leader) + self.margin for each in rivals):
                # It holds. What is left are its neighbours that the short runs could not tell from it.
                near = (each for each in self._tried_next_to(leader) if each in rivals)
                rivals = [each for each in near if self._early[each] >= self._early[leader] - self.margin]
        return leader, RaceRound(chosen=leader)

    def _best_known(self) -> int:
        return max(self._ranked, key=lambda each: self._late(each) if each in self.whole else self._early[each])

    @cached_property
    def _ranked(self) -> list[int]:
        """Seeds differ in luck, so candidates that have run on all of them come first. Of equals, the first wins."""

        def rank(each: int) -> tuple[bool, bool, float]:
            return self._early[each] > -inf, len(self.short.get(each, ())) >= self.seeds, self._early[each]

        return sorted(range(len(self.candidates)), key=rank, reverse=True)

    @cached_property
    def _early(self) -> dict[int, float]:
        return {each: _without_collapses(self.short.get(each, ())) for each in range(len(self.candidates))}

    def _late(self, candidate: int) -> float:
        return _without_collapses(self.whole[candidate])

    def _past_the_edge(self, candidate: int) -> Values | None:
        return next(
            (each for each in self._neighbours(candidate) if each not in (*self.candidates, *self.barred)), None
        )

    def _tried_next_to(self, candidate: int) -> list[int]:
        return [self.candidates.index(values) for values in self._neighbours(candidate) if values in self.candidates]

    def _neighbours(self, candidate: int) -> Iterator[Values]:
        own = self.candidates[candidate]
        for key, value in own.items():
            yield from (own | {key: other} for other in _next_to(value, [each[key] for each in self.candidates]))


def _next_to(value: Any, tried: list[Any]) -> list[Any]:
    """Real numbers go on past the ends by the ratio there. A whole number may be a size, which needs planning."""
    if not all(type(each) in (int, float) for each in tried):
        return [other for index, other in enumerate(tried) if other != value and other not in tried[:index]]
    line = sorted(set(tried))
    if any(type(each) is float for each in line):
        below, above = (
            [float(f"{end * end / inner:.{_DIGITS}g}")] if end > 0 < inner else []
            for end, inner in (line[:2], line[:-3:-1])
        )
        line = sorted({*below, *line, *above})
    place = line.index(value)
    return [*line[place + 1 : place + 2], *line[max(0, place - 1) : place]]


def _known(score: float | None) -> float:
    return -inf if score is None else score


def _without_collapses(scores: Sequence[float | None]) -> float:
    """As in a verdict, so that one run which collapses does not rule a candidate out."""
    known = [score for score in scores if score is not None]
    return fmean(compress(known, ~_collapsed(known))) if known else -inf


def _collapsed(scores: Sequence[float]) -> np.ndarray:
    return runs_under(COLLAPSED, np.array(scores)[:, None])
