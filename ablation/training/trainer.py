"""What the native loop and the TRL arm both offer to a run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from ablation.config import OptimizerConfig, RunConfig
from ablation.errors import UsageError
from ablation.model.policy import Policy
from ablation.records import Problem
from ablation.training.progress import Progress, StepWork

__all__ = ["Progress", "StepWork", "Trainer", "build_optimizer", "build_trainer"]


class Trainer(ABC):
    def __init__(self, config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> None:
        self.config, self.policy, self.problems = config, policy, problems
        self.optimizer = build_optimizer(config.optimizer, policy)

    @abstractmethod
    def train(self, progress: Progress) -> None:
        """Take steps while `progress.next_step()` allows, and `progress.record` each."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint needs besides the weights and the optimizer, as JSON data."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Release engines and verifier processes."""


def build_trainer(config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> Trainer:
    return config.trainer.build(config, policy, problems)


def build_optimizer(config: OptimizerConfig, policy: Policy) -> torch.optim.Optimizer:
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in config.options.items()}
    optimizer = config.resolve()
    try:
        return optimizer(list(policy.trainable().values()), lr=config.lr, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The keys of optimizer={config.name} do not fit {config.target}: {error}") from error
