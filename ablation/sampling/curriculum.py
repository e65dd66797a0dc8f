"""Favours the problems most likely to give contrast for the tokens they cost, and keeps exploring.

It spends no rollouts of its own. Cost is counted in tokens, not seconds, so that a seed gives the same run twice.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ablation.config import SamplingConfig
from ablation.config.options import CurriculumOption
from ablation.records import Group, Problem
from ablation.sampling.features import prompt_text
from ablation.sampling.pass_rates import PassRates
from ablation.sampling.uniform import RollOut, UniformSampler
from ablation.stats.seeds import stream_seed


class CurriculumSampler:
    def __init__(
        self,
        problems: Sequence[Problem],
        config: SamplingConfig,
        seed: int,
        *,
        candidates: int = CurriculumOption.candidates,
        explore: float = CurriculumOption.explore,
        half_life: float = CurriculumOption.half_life,
        cost_weight: float = CurriculumOption.cost_weight,
    ) -> None:
        # This checks them, for a subclass too.
        CurriculumOption(candidates=candidates, explore=explore, half_life=half_life, cost_weight=cost_weight)
        self._config, self._seed, self._explore, self._cost_weight = config, seed, explore, cost_weight
        self._pool_size = min(candidates * config.prompts_per_step, len(problems))
        self._stream = UniformSampler(problems, config, seed)
        self._rates = PassRates(problems, half_life)
        self._tokens_per_character, self._completion_tokens = 1.0, 0.0

    def collect(self, roll_out: RollOut) -> list[Group]:
        groups = roll_out(self._choose())
        self._rates.observe(groups)
        characters = sum(len(prompt_text(group.problem)) for group in groups)
        self._tokens_per_character = sum(len(group.prompt) for group in groups) / characters
        # Equal completions are computed once.
        distinct = [{completion.tokens for completion in group.completions} for group in groups]
        self._completion_tokens = sum(len(tokens) for group in distinct for tokens in group) / len(groups)
        return groups

    def state(self) -> dict[str, Any]:
        cost = [self._tokens_per_character, self._completion_tokens]
        return {"stream": self._stream.state(), "rates": self._rates.state(), "cost": cost}

    def restore(self, state: dict[str, Any]) -> None:
        self._stream.restore(state["stream"])
        self._rates.restore(state["rates"])
        self._tokens_per_character, self._completion_tokens = state["cost"]

    def _choose(self) -> list[Problem]:
        count, step = self._config.prompts_per_step, self._rates.step
        # Candidates are the next stretch of a shuffled epoch, so a favourite comes up only once in each.
        pool = list({problem.id: problem for problem in self._stream.draw(self._pool_size)}.values())
        if len(pool) <= count:
            return pool + self._stream.draw(count - len(pool))
        random = np.random.default_rng(stream_seed(self._seed, "curriculum", step))
        exploring = min(count, int(self._explore * count + random.random()))
        chosen, rest = pool[:exploring], pool[exploring:]
        characters = np.array([len(prompt_text(problem)) for problem in rest])
        tokens = characters * self._tokens_per_character + self._completion_tokens
        worth = self._rates.contrast_chance(rest, self._config.group_size) / tokens**self._cost_weight
        return chosen + [rest[index] for index in np.argsort(-worth, kind="stable")[: count - exploring]]
