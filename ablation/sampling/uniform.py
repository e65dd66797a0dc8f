"""Every training problem once an epoch, in a seeded order."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from ablation.config import SamplingConfig
from ablation.records import Group, Problem
from ablation.stats.seeds import stream_seed

RollOut = Callable[[Sequence[Problem]], list[Group]]


class UniformSampler:
    def __init__(self, problems: Sequence[Problem], config: SamplingConfig, seed: int) -> None:
        self._problems, self._config, self._seed = problems, config, seed
        self._drawn = 0
        self._epoch = -1
        self._order: list[Problem] = []

    def collect(self, roll_out: RollOut) -> list[Group]:
        """The groups of one step."""
        return roll_out(self.draw(self._config.prompts_per_step))

    def draw(self, count: int) -> list[Problem]:
        return [self._next() for _ in range(count)]

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]

    def _next(self) -> Problem:
        epoch, position = divmod(self._drawn, len(self._problems))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._problems)
            Random(stream_seed(self._seed, "order", epoch)).shuffle(self._order)
        self._drawn += 1
        return self._order[position]
