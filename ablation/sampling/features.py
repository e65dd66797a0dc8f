"""Describes a problem by what it shares with others, so that one problem's rollouts speak for its neighbours."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ablation.records import Problem

_MAX_TRAITS = 48
_SAMPLE = 512
_TRAIT_SPREAD = 0.5  # a trait's prior effect, beside 1 for the task as a whole
_MEASURE_SPREAD = 0.4
_DIGITS = re.compile(r"\d+")


class Features:
    """A constant, three measures of the prompt, and each comma-separated trait of the difficulty label."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        traits = Counter(trait for problem in problems for trait in _traits(problem))
        self._traits = {trait: index for index, (trait, _) in enumerate(traits.most_common(_MAX_TRAITS))}
        # Not evenly spaced: generated tasks cycle through their levels.
        sample = np.random.default_rng(0).permutation(len(problems))[:_SAMPLE]
        measures = np.array([_measures(problems[index]) for index in sample])
        self._centre, spread = measures.mean(0), measures.std(0)
        self._scale = np.where(spread > 1e-9, spread, np.inf)
        self.size = 1 + len(self._centre) + len(self._traits)

    def of(self, problems: Sequence[Problem]) -> np.ndarray:
        """[problems, size]"""
        measures = (np.array([_measures(problem) for problem in problems]) - self._centre) / self._scale
        traits = np.zeros((len(problems), len(self._traits)))
        for row, problem in enumerate(problems):
            traits[row, [self._traits[trait] for trait in _traits(problem) if trait in self._traits]] = _TRAIT_SPREAD
        return np.hstack([np.ones((len(problems), 1)), _MEASURE_SPREAD * measures.clip(-3, 3), traits])


def prompt_text(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else "\n".join(m.content for m in problem.prompt)


def _traits(problem: Problem) -> list[str]:
    return [trait.strip() for trait in problem.difficulty.casefold().split(",")] if problem.difficulty else []


def _measures(problem: Problem) -> np.ndarray:
    """The prompt's length, how many numbers it holds, and how long they are."""
    text = prompt_text(problem)
    numbers = _DIGITS.findall(text)
    return np.log1p([len(text), len(numbers), sum(map(len, numbers)) / max(1, len(numbers))])
