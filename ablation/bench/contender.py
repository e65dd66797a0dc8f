"""One face on the native loop and on TRL, for timing their phases on given prompts and batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ablation.bench.workload import Workload, forced
from ablation.config import RunConfig
from ablation.errors import UsageError
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Tokens
from ablation.rollout.engine import Rollout, build_rollout
from ablation.training.native import NativeTrainer
from ablation.training.progress import StepWork
from ablation.training.support import PLAIN_ROLLOUT, UNIFORM_SAMPLER, uses_trl, uses_vllm
from ablation.training.trainer import build_trainer

Score = Callable[[int, Sequence[Completion]], Group]  # from a prompt's index and its completions


class Contender(ABC):
    """Give it an optimizer with lr 0: a step then costs what it always does, and leaves the weights as they were."""

    def __init__(self, config: RunConfig, policy: Policy, optimizer: torch.optim.Optimizer, prompt_tokens: int) -> None:
        self.config, self.policy, self.optimizer, self.prompt_tokens = config, policy, optimizer, prompt_tokens

    @abstractmethod
    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sequence[Sequence[Completion]]]:
        """The seconds of a rollout, weight sync included, and each prompt's completions."""

    @abstractmethod
    def learn(self, groups: Sequence[Group]) -> float:
        """The seconds of an update, optimizer step included."""

    @abstractmethod
    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork: ...

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Contenders share a GPU, so each holds its optimizer's state there, and spare memory, only in its turn.

        All of them then start from an empty allocator, as TRL does in any case.
        """
        if self.policy.device.type != "cuda":
            yield
            return
        _move_moments(self.optimizer, self.policy.device)
        try:
            yield
        finally:
            _move_moments(self.optimizer, torch.device("cpu"))
            torch.cuda.empty_cache()

    def warm_up(self, prompts: Sequence[Tokens], rollout: bool, update: bool) -> None:
        """Pay for imports, compilation and the optimizer's state before the clock runs."""
        if self.policy.device.type != "cpu" or uses_vllm(self.config):
            self._rehearse(prompts, rollout, update)
            return
        # Nothing on a CPU depends on the shapes, and a whole step can take minutes there.
        config = replace(
            self.config,
            decoding=replace(self.config.decoding, max_tokens=2),
            sampling=replace(self.config.sampling, prompts_per_step=1, group_size=2),
            trainer=replace(self.config.trainer, options={}) if uses_trl(self.config) else self.config.trainer,
        )
        with closing(type(self)(config, self.policy, self.optimizer, 2)) as miniature:
            miniature._rehearse([prompts[0][:2]], rollout, update)

    def _rehearse(self, prompts: Sequence[Tokens], rollout: bool, update: bool) -> None:
        if rollout:
            self.sample(prompts, 0)
        if update:
            rows = [
                Completion(prompts[0][:1] * self.config.decoding.max_tokens, False)
            ] * self.config.sampling.group_size
            self.learn([forced(Workload(tuple(prompts), 0), index, rows) for index in range(len(prompts))])


class NativeContender(Contender):
    @cached_property
    def _rollout(self) -> Rollout:
        return build_rollout(self.config, self.policy)

    @cached_property
    def _trainer(self) -> NativeTrainer:
        # It only learns, so it gets an engine and a sampler that cost nothing to build.
        sampling = replace(self.config.sampling, target=UNIFORM_SAMPLER, options={})
        trainer = build_trainer(replace(self.config, rollout=PLAIN_ROLLOUT, sampling=sampling), self.policy, [])
        if not isinstance(trainer, NativeTrainer):
            raise UsageError(f"trainer={self.config.trainer.name} cannot be timed: it must subclass NativeTrainer.")
        trainer.optimizer = self.optimizer
        return trainer

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sequence[Sequence[Completion]]]:
        rollout = self._rollout
        self.policy.version += 1  # in training, each rollout follows an update
        start = now(self.policy.device)
        sampled = rollout.sample(prompts, self.config.sampling.group_size, seed)
        return now(self.policy.device) - start, sampled

    def learn(self, groups: Sequence[Group]) -> float:
        trainer = self._trainer
        start = now(self.policy.device)
        trainer.learn(groups)
        return now(self.policy.device) - start

    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork:
        rollout_seconds, sampled = self.sample(prompts, seed)
        trainer = self._trainer
        start = now(self.policy.device)
        groups = [score(index, completions) for index, completions in enumerate(sampled)]
        scored = now(self.policy.device)
        learned = trainer.learn(groups)
        return StepWork(groups, rollout_seconds, scored - start, now(self.policy.device) - scored, *learned)

    def close(self) -> None:
        for name in ("_rollout", "_trainer"):
            if name in vars(self):
                vars(self).pop(name).close()


class TrlContender(Contender):
    def __init__(self, *arguments: Any) -> None:
        from ablation.training.trl_loop import TrlLoop  # importing TRL takes seconds

        super().__init__(*arguments)
        self._loop = TrlLoop(self.config, self.policy, self.optimizer, self.prompt_tokens)

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sequence[Sequence[Completion]]]:
        return self._loop.stock.sample(prompts, seed)

    def learn(self, groups: Sequence[Group]) -> float:
        return self._loop.learn(groups).update_seconds

    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork:
        return self._loop.step(prompts, score, seed)

    def close(self) -> None:
        self._loop.close()


def _move_moments(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = value.to(device)


def build_contender(
    config: RunConfig, policy: Policy, optimizer: torch.optim.Optimizer, prompt_tokens: int
) -> Contender:
    """`prompt_tokens` is the length of a long prompt."""
    return (TrlContender if uses_trl(config) else NativeContender)(config, policy, optimizer, prompt_tokens)


def for_timing(config: RunConfig) -> RunConfig:
    """`config` on one device, with weights that never move."""
    return replace(
        config, optimizer=replace(config.optimizer, lr=0.0), runtime=replace(config.runtime, devices=1, nodes=1)
    )
