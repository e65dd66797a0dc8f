"""GRPO: sample a group of completions for each problem, verify them, and move towards the better ones of each group.

It departs from the paper as most implementations do: one optimizer step covers a whole rollout, the reference model
stays the base model, and a truncated completion earns 0. Every rank holds the same sampler and sees every group, so
the denominators are the whole step's, and the ranks' gradients simply add.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ablation.config import RunConfig
from ablation.errors import Diverged, require
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Group, Problem
from ablation.rollout.drift import DriftGuard
from ablation.rollout.engine import build_rollout
from ablation.seeds import stream_seed
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.scoring import Scorer
from ablation.training.batch import Batch, make_batch
from ablation.training.ranks import Ranks
from ablation.training.trainer import Progress, StepWork, Trainer
from ablation.training.update import UpdateOutput, build_update


class Learned(NamedTuple):
    """Of the first, on-policy iteration."""

    loss: float
    grad_norm: float
    entropy: float | None
    logprob_gap: float | None


class NativeTrainer(Trainer):
    def __init__(self, config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> None:
        super().__init__(config, policy, problems)
        self.ranks = Ranks.current()
        self.sampler = config.sampling.build(problems, config.sampling, config.seed)
        self.update = build_update(config, policy)
        require(
            config.objective.importance_cap is None or not self.update.keeps_groups_whole,
            f"kernel={config.kernel.name} computes the whole loss itself, so it cannot apply "
            "objective.importance_cap. Use kernel=fused, or set the key to null.",
        )
        needs_copy = config.objective.beta > 0 and not policy.has_adapter
        self._reference = build_update(config, policy.frozen_copy()) if needs_copy else None
        self.scorer = Scorer(config.verifier, config.seed, training=True)
        self.rollout = build_rollout(config, policy)
        self._drift = DriftGuard(config, policy, f"rollout={config.rollout.name}")
        self._rollouts = 0
        self._sampled: list[Group] = []
        self._verify_seconds = 0.0

    def train(self, progress: Progress) -> None:
        device = self.policy.device
        while progress.next_step():
            self._sampled, self._verify_seconds = [], 0.0
            start = now(device)
            groups = self.sampler.collect(self.roll_out)
            collected = now(device)
            learned = self.learn(groups)
            rollout_seconds, update_seconds = collected - start - self._verify_seconds, now(device) - collected
            progress.record(StepWork(self._sampled, rollout_seconds, self._verify_seconds, update_seconds, *learned))

    def roll_out(self, problems: Sequence[Problem]) -> list[Group]:
        ranks, policy = self.ranks, self.policy
        prompts = [encode_prompt(policy.tokenizer, problem) for problem in problems]
        seed = stream_seed(self.config.seed, "rollout", self._rollouts, ranks.index)
        self._rollouts += 1
        own = slice(ranks.index, None, ranks.count)
        sampled = self.rollout.sample(prompts[own], self.config.sampling.group_size, seed) if prompts[own] else []
        start = now(policy.device)
        scored = []
        for problem, prompt, completions in zip(problems[own], prompts[own], sampled, strict=True):
            texts = [None if completion.truncated else policy.decode(completion.tokens) for completion in completions]
            rewards, outcomes = self.scorer.score(problem, texts)
            scored.append(Group(problem, prompt, tuple(completions), tuple(rewards), tuple(outcomes)))
        self._verify_seconds += now(policy.device) - start
        by_rank = ranks.gather(scored)
        groups = [by_rank[index % ranks.count][index // ranks.count] for index in range(len(problems))]
        self._sampled += groups
        return groups

    def learn(self, groups: Sequence[Group]) -> Learned:
        config = self.config
        batch = self._own_share(
            make_batch(groups, self.update.objective, config.decoding.max_tokens, self.policy.device)
        )
        if config.objective.beta:
            batch = batch.with_logps(ref_logps=self._reference_logprobs(batch))
        output = self.update.backward(batch)
        loss, entropy, gap = self._summarise(batch, output)
        grad_norm = self._step(loss)
        # The first iteration ran on the weights that sampled, so its log-probs are the old ones.
        batch = batch.with_logps(old_logps=output.logprobs)
        for _ in range(config.objective.iterations - 1):
            self._step(sum(self.ranks.gather(self.update.backward(batch).loss)))
        return Learned(loss, grad_norm, entropy, gap)

    def _step(self, loss: float) -> float:
        parameters = list(self.policy.trainable().values())
        # A step without contrast still steps the optimizer, because momentum moves the weights.
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.ranks.add_up([parameter.grad for parameter in parameters if parameter.grad is not None])
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, self.config.optimizer.max_grad_norm))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise Diverged(f"The loss is {loss} and the gradient's norm is {norm}.")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.policy.version += 1
        return norm

    def _own_share(self, batch: Batch) -> Batch:
        """This rank's groups. Those with contrast are dealt first, since only they cost a packed update anything."""
        if self.ranks.count == 1:
            return batch
        moves = (batch.loss.advantages != 0).tolist()
        groups = sorted(batch.groups(), key=lambda rows: not any(moves[row] for row in rows))
        return batch.select([row for rows in groups[self.ranks.index :: self.ranks.count] for row in rows])

    def _reference_logprobs(self, batch: Batch) -> Tensor:
        if self._reference is not None:
            return self._reference.logprobs(batch)
        with self.policy.model.disable_adapter():
            return self.update.logprobs(batch)

    def _summarise(self, batch: Batch, output: UpdateOutput) -> tuple[float, float | None, float | None]:
        """The loss, entropy and log-prob gap over all ranks. Stops the run if the engine has drifted."""
        engine = batch.loss.engine_logps
        own_gap = None if engine is None else float((engine - output.logprobs)[output.computed].abs().mean())
        shares = self.ranks.gather((output.loss, int(output.computed.sum()), output.entropy, own_gap))
        losses, tokens, entropies, gaps = zip(*shares, strict=True)
        gap = _weighted_mean(gaps, tokens)
        if gap is not None:
            self._drift.check(gap, self.rollout.gap_bound)
        return sum(losses), _weighted_mean(entropies, tokens), gap

    def state(self) -> dict[str, Any]:
        return {"rollouts": self._rollouts, "sampler": self.sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._rollouts = state["rollouts"]
        self.sampler.restore(state["sampler"])

    def close(self) -> None:
        self.rollout.close()
        self.scorer.close()


def _weighted_mean(values: Sequence[float | None], weights: Sequence[int]) -> float | None:
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None and weight]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else None
