"""Checks each arm's own length and levels against the frozen training problems."""

from collections.abc import Sequence

from ablation.errors import require
from ablation.records import Problem
from ablation.study.record.waves import Arm
from ablation.tasks.items import listing
from ablation.tasks.lengths import PromptRuler
from ablation.tasks.levels import of_levels


def check_training_data(arms: Sequence[Arm], train: Sequence[Problem]) -> None:
    distinct = {(each.sampling.levels, each.sampling.max_tokens): each for arm in arms for each in arm.configs}
    for (levels, length), config in distinct.items():
        problems = of_levels(train, levels)
        if length and length > config.decoding.max_tokens:
            ruler = PromptRuler(config.model, config.for_training().decoding, "sampling.max_tokens")
            faults = list(ruler.too_long(problems).values())
            require(
                not faults, f"sampling.max_tokens={length} leaves no room for some prompts. Lower it:{listing(faults)}"
            )
