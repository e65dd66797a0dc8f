"""The learning rate over a run: a warm-up, then one of transformers' shapes."""

import math
from statistics import fmean

import torch

from ablation.config import OptimizerConfig, RunConfig


def rate_factor(config: OptimizerConfig, done: float) -> float:
    """`done` is the share of the run before an optimizer step."""
    if done < config.warmup:
        return done / config.warmup
    decayed = min(1.0, (done - config.warmup) / (1 - config.warmup)) if config.warmup < 1 else 0.0
    return {"constant": 1.0, "linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2}[config.schedule]


class Schedule:
    """Sets the rate before each step of an optimizer, whichever trainer takes it. It keeps nothing between rollouts."""

    def __init__(self, config: RunConfig, optimizer: torch.optim.Optimizer) -> None:
        self._config, self._updates = config.optimizer, config.objective.updates
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._start = self._width = 0.0
        self._rates: list[float] = []
        self._optimizer = optimizer
        if self._config.warmup or self._config.schedule != "constant":  # or an optimizer may keep its own schedule
            optimizer.register_step_pre_hook(self._set_rate)

    def begin(self, start: float, width: float) -> None:
        """The next rollout takes up this stretch of the run, in shares."""
        self._start, self._width, self._rates = start, width, []

    @property
    def rate(self) -> float:
        """The mean since `begin`."""
        return fmean(self._rates) if self._rates else float(self._optimizer.param_groups[0]["lr"])

    def _set_rate(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        factor = rate_factor(self._config, self._start + self._width * len(self._rates) / self._updates)
        for group, peak in zip(optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        self._rates.append(float(optimizer.param_groups[0]["lr"]))
