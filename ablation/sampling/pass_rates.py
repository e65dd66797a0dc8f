"""A running estimate of each problem's pass rate, from training rollouts alone.

A problem's log-odds of passing are `features @ weights` plus an offset of its own. Weights and offsets have Gaussian
beliefs. Each group updates them by matching the moments of the exact posterior (assumed-density filtering).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ablation.records import PASS_SCORE, Group, Problem
from ablation.sampling.features import Features

_WEIGHT_VARIANCE = 2.0
_OFFSET_VARIANCE = 1.5
_REMEMBERED = 20_000  # problems whose own offset is kept
_OFFSETS_LAST = 8  # times as long as the weights: that a problem is harder than its like changes slowly

_NODES, _MASSES = hermegauss(61)
_MASSES = _MASSES / _MASSES.sum()


class PassRates:
    def __init__(self, problems: Sequence[Problem], half_life: float) -> None:
        self._features = Features(problems)
        self._keep = 0.5 ** (1 / half_life)
        self._prior = _WEIGHT_VARIANCE * np.eye(self._features.size)
        self._weights, self._covariance = np.zeros(self._features.size), self._prior.copy()
        self._offsets: dict[str, list[float]] = {}  # mean, variance and the step that last saw the problem
        self.step = 0

    def contrast_chance(self, problems: Sequence[Problem], group_size: int) -> np.ndarray:
        """The chance that a group on each problem holds both a pass and a failure."""
        features = self._features.of(problems)
        offset, offset_variance = np.array([self._offset(problem.id) for problem in problems]).T
        variance = ((features @ self._covariance) * features).sum(1) + offset_variance
        log_odds = (features @ self._weights + offset)[:, None] + np.sqrt(variance)[:, None] * _NODES
        passes = np.exp(-np.logaddexp(0, -log_odds))
        return (1 - passes**group_size - (1 - passes) ** group_size) @ _MASSES

    def observe(self, groups: Sequence[Group]) -> None:
        """Take in a step's groups, then forget a little, since the step is about to move the policy."""
        for group, features in zip(groups, self._features.of([group.problem for group in groups]), strict=True):
            self._observe(group, features)
        self._covariance = self._keep * self._covariance + (1 - self._keep) * self._prior
        self.step += 1

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "weights": self._weights.tolist(),
            "covariance": self._covariance.tolist(),
            "offsets": [[name, *belief] for name, belief in self._offsets.items()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._offsets = state["step"], {name: belief for name, *belief in state["offsets"]}
        self._weights, self._covariance = np.array(state["weights"]), np.array(state["covariance"])

    def _offset(self, name: str) -> tuple[float, float]:
        mean, variance, step = self._offsets.get(name, (0.0, _OFFSET_VARIANCE, self.step))
        keep = self._keep ** ((self.step - step) / _OFFSETS_LAST)
        return keep * mean, keep**2 * variance + (1 - keep**2) * _OFFSET_VARIANCE

    def _observe(self, group: Group, features: np.ndarray) -> None:
        name = group.problem.id
        offset, offset_variance = self._offset(name)
        direction = self._covariance @ features
        mean, variance = features @ self._weights + offset, features @ direction + offset_variance
        log_odds = mean + np.sqrt(variance) * _NODES
        # The verifier's pass, read from its scores so that `verifier.random_reward` gives nothing of the answers away.
        passes = sum(score >= PASS_SCORE for score in group.scores or group.rewards)
        log_likelihood = passes * log_odds - len(group.rewards) * np.logaddexp(0, log_odds)
        posterior = _MASSES * np.exp(log_likelihood - log_likelihood.max())
        posterior /= posterior.sum()
        new_mean = posterior @ log_odds
        new_variance = posterior @ (log_odds - new_mean) ** 2
        shift, shrink = (new_mean - mean) / variance, max(0.0, variance - new_variance) / variance**2
        self._weights += shift * direction
        self._covariance -= shrink * np.outer(direction, direction)
        self._offsets.pop(name, None)  # so that the oldest come first
        self._offsets[name] = [
            float(offset + shift * offset_variance),
            float(offset_variance - shrink * offset_variance**2),
            self.step,
        ]
        if len(self._offsets) > _REMEMBERED:
            del self._offsets[next(iter(self._offsets))]
