"""DAPO's dynamic sampling, with a bound: groups without contrast are replaced by fresh problems."""

from collections.abc import Sequence

from ablation.config import SamplingConfig
from ablation.config.options import RefillOption
from ablation.records import Group, Problem
from ablation.sampling.uniform import RollOut, UniformSampler


class RefillSampler(UniformSampler):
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
