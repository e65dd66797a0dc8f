"""Favours the levels of difficulty that have lately given contrast."""

from collections.abc import Sequence
from random import Random
from typing import Any

from ablation.config import SamplingConfig
from ablation.records import Group, Problem
from ablation.sampling.uniform import RollOut, UniformSampler
from ablation.seeds import stream_seed


class CurriculumSampler:
    def __init__(self, problems: Sequence[Problem], config: SamplingConfig, seed: int) -> None:
        self._uniform, self._config, self._seed = UniformSampler(problems, config, seed), config, seed
        self._counts: dict[str, list[float]] = {}

    def collect(self, roll_out: RollOut) -> list[Group]:
        count = self._config.prompts_per_step
        random = Random(stream_seed(self._seed, "curriculum", self._uniform.state()["drawn"]))
        candidates = self._uniform.draw(4 * count)
        candidates.sort(key=lambda problem: -random.betavariate(*self._counts.get(problem.difficulty, [1, 1])))
        groups = roll_out(candidates[:count])
        for group in groups:
            self._counts.setdefault(group.problem.difficulty, [1, 1])[not group.has_contrast] += 1
        return groups

    def state(self) -> dict[str, Any]:
        return self._uniform.state() | {"counts": {level: list(pair) for level, pair in self._counts.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        self._uniform.restore(state)
        self._counts = state["counts"]
