"""The samplers that take every training problem once an epoch, in a seeded order: `uniform` and `refill`."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from ablation.config import SamplingConfig
from ablation.config.options import RefillOption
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


class RefillSampler(UniformSampler):
    """DAPO's dynamic sampling, with a bound: groups without contrast are replaced by fresh problems."""

    def __init__(
        self, problems: Sequence[Problem], config: SamplingConfig, seed: int, *, rounds: int = RefillOption.rounds
    ) -> None:
        super().__init__(problems, config, seed)
        self._rounds = RefillOption(rounds=rounds).rounds

    def collect(self, roll_out: RollOut) -> list[Group]:
        """Always `prompts_per_step` groups: those of the last round stay, with contrast or without."""
        groups = super().collect(roll_out)
        for _ in range(self._rounds):
            useful = [group for group in groups if group.has_contrast]
            if len(useful) == len(groups):
                break
            groups = useful + roll_out(self.draw(len(groups) - len(useful)))
        return groups
