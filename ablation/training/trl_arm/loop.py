"""Feeds each step's input to TRL's own training loop, and reports each step as the native loop does."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import TrainerCallback

from ablation.config import RunConfig
from ablation.errors import Diverged
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Group, Tokens, mean_or_none
from ablation.rollout.drift import DriftGuard
from ablation.rollout.vllm import gap_bound
from ablation.rollout.vllm_engine import shut_down
from ablation.training.ranks import Ranks
from ablation.training.trainer import Learned, Score, StepWork
from ablation.training.trl_arm.settings import grpo_settings
from ablation.training.trl_arm.stock import StepInput, TimedGRPOTrainer


class TrlLoop(TrainerCallback):
    def __init__(self, config: RunConfig, policy: Policy, optimizer: torch.optim.Optimizer, prompt_tokens: int) -> None:
        """`prompt_tokens`, the length of a long prompt, sizes the micro-batches."""
        self._config, self._policy, self._ranks = config, policy, Ranks.current()
        self._folder = TemporaryDirectory()  # TRL insists on one, and saves nothing there
        self.settings = grpo_settings(config, policy, prompt_tokens)
        self.stock = TimedGRPOTrainer(config, policy, optimizer, self.settings, self._folder.name)
        self.stock.add_callback(self)
        self._drift = DriftGuard(config, policy, "TRL's vLLM" if config.vllm else "TRL's generation")
        self._gap_bound = None
        if config.vllm:
            self._gap_bound = gap_bound(policy, config.decoding, config.vllm)

    def run(self, inputs: Iterable[StepInput], record: Callable[[StepWork], None]) -> None:
        """Take a step for each input. An input is asked for only once the step before it has been recorded."""
        self._inputs: Iterator[StepInput] = iter(inputs)
        self._record = record
        if self._begin_next():
            self.stock.train()

    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork:
        return self._run_one(StepInput(prompts, lambda indices, sampled: list(map(score, indices, sampled)), seed))

    def learn(self, groups: Sequence[Group]) -> StepWork:
        """A step on saved groups."""
        prompts = [group.prompt for group in groups]
        return self._run_one(
            StepInput(prompts, lambda indices, _: [groups[index] for index in indices], 0, saved=groups)
        )

    def _run_one(self, step_input: StepInput) -> StepWork:
        steps: list[StepWork] = []
        self.run([step_input], steps.append)
        return steps[0]

    def close(self) -> None:
        if self._config.vllm and self._ranks.count == 1 and not self.stock.shared_engine:
            shut_down(self.stock.vllm_generation.llm)
        self._folder.cleanup()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = now(self._policy.device)  # the trainer's set-up is no part of a step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """TRL calls this after each optimizer step, and once more with a summary."""
        if "loss" not in logs:
            return
        self._policy.version += 1
        loss, norm = float(logs["loss"]), float(logs["grad_norm"])
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise Diverged(f"The loss is {loss} and the gradient's norm is {norm}.")
        if not self._logs:
            self._gap, self._entropy = self._checked_gap(), self._sampled_entropy()
        self._logs.append(logs)
        if len(self._logs) < self._config.objective.updates:
            return
        rollout, verify = self.stock.rollout_seconds, self.stock.verify_seconds
        update = now(self._policy.device) - self._started - rollout - verify
        groups = [group for share in self._ranks.gather(self.stock.groups) for group in share]
        self._record(StepWork(groups, rollout, verify, update, *self._learned()))
        control.should_training_stop = not self._begin_next()

    def _learned(self) -> Learned:
        """From TRL's own logs, which weigh micro-batches alike where the native loop weighs tokens alike."""
        first_pass = self._logs[: self._config.objective.minibatches]
        clipped = (logs.get("clip_ratio/region_mean", logs.get("cispo_clip_ratio")) for logs in self._logs)
        found = {"kl": mean_or_none(logs.get("kl") for logs in first_pass), "clip_fraction": mean_or_none(clipped)}
        metrics = {name: value for name, value in found.items() if value is not None}
        first = self._logs[0]
        return Learned(float(first["loss"]), float(first["grad_norm"]), self._entropy, self._gap, metrics)

    def _sampled_entropy(self) -> float | None:
        """Known only if the on-policy optimizer step scored every token that was sampled."""
        objective, rows = self._config.objective, [row for group in self.stock.groups for row in group.completions]
        is_whole = objective.minibatches == 1 and not (objective.mask_truncated and any(row.truncated for row in rows))
        own = float(sum(self.stock.entropy_sums)), sum(len(row.tokens) for row in rows), not is_whole
        total, tokens, partial = map(sum, zip(*self._ranks.gather(own), strict=True))
        return None if partial else total / tokens

    def _checked_gap(self) -> float | None:
        """The mean log-prob gap of the on-policy optimizer step. Stops the run if the engine has drifted."""
        own = self.stock.logprob_gaps
        shares = self._ranks.gather((float(sum(gaps.sum() for gaps in own)), sum(map(len, own))))
        total, tokens = map(sum, zip(*shares, strict=True))
        if not tokens:
            return None
        gap = total / tokens
        self._drift.check(gap, self._gap_bound)
        return gap

    def _begin_next(self) -> bool:
        step_input = next(self._inputs, None)
        if step_input is not None:
            self.stock.begin(step_input)
            self._logs: list[dict[str, Any]] = []
            self._started = now(self._policy.device)
        return step_input is not None
