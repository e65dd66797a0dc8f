"""GRPO: sample a group of completions for each problem, verify them, and move towards the better ones of each group.

It departs from the paper as most implementations do: the reference model stays the base model, and a truncated
completion is wrong. Every rank holds the same sampler and sees every group, so the denominators are the whole step's,
and the ranks' gradients simply add.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ablation.config import RunConfig
from ablation.errors import require
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem, Tokens
from ablation.rewards.grader import Grader
from ablation.rollout.drift import DriftGuard
from ablation.rollout.engine import build_rollout, cut_at_stop_strings, sample_share
from ablation.stats.seeds import stream_seed
from ablation.tasks.prompts import encode_prompt
from ablation.training.batch import Batch, make_batch
from ablation.training.diagnostics import observe, observe_gap, observe_whole_kl, observed, sampled_entropy
from ablation.training.progress import Progress
from ablation.training.ranks import Ranks
from ablation.training.stepping import clipped_step, summed_gradient_norm
from ablation.training.trainer import Learned, Sampled, StepWork, Trainer
from ablation.training.update import Update, build_update


class NativeTrainer(Trainer):
    def __init__(self, config: RunConfig, policy: Policy, problems: Sequence[Problem]) -> None:
        super().__init__(config, policy, problems)
        self.ranks = Ranks.current()
        self.sampler = config.sampling.build(self.problems, config.sampling, config.seed)
        self.update = build_update(config, policy)
        self.stopwatch = self.update.stopwatch  # of "verify", "head" and "optimizer", while it is `running`
        require(
            config.objective.importance_cap is None or not self.update.keeps_groups_whole,
            f"kernel={config.kernel.name} computes the whole loss itself, so it cannot apply "
            "objective.importance_cap. Use kernel=fused, or set the key to null.",
        )
        self._reference = None if policy.has_adapter else self.update
        if config.objective.beta > 0 and not (policy.has_adapter or policy.stays_still):
            self._reference = build_update(config, policy.frozen_copy())
        self.grader = Grader(config, policy, self.problems)
        self.rollout = build_rollout(config, policy)
        self._drift = DriftGuard(config, policy, f"rollout={config.rollout.name}")
        self._rollouts = self._steps = 0
        self._sampled: list[Group] = []
        self._verify_seconds = 0.0

    def train(self, progress: Progress) -> None:
        device = self.policy.device
        while progress.next_step():
            self._sampled, self._verify_seconds, self._steps = [], 0.0, progress.step
            start = now(device)
            groups = self.sampler.collect(self.roll_out)
            self._require_on_policy(groups)
            collected = now(device)
            learned = self.learn(groups)
            rollout_seconds, update_seconds = collected - start - self._verify_seconds, now(device) - collected
            # A sampler may have discarded groups, again by their rewards.
            learned = learned._replace(entropy=sampled_entropy(self._sampled, self.config.decoding))
            progress.record(StepWork(self._sampled, rollout_seconds, self._verify_seconds, update_seconds, *learned))

    def _require_on_policy(self, groups: Sequence[Group]) -> None:
        """The update takes the present weights for those that sampled, so any other completion would bias it."""
        fresh = [completion for group in self._sampled for completion in group.completions]
        same = set(map(id, fresh))  # only a sampler's copies need comparing
        require(
            all(id(each) in same or each in fresh for group in groups for each in group.completions),
            f"sampling={self.config.sampling.name} returned completions that were not sampled in this step, such as "
            "groups from an earlier step. Return only groups that roll_out gave in this call of collect; to come "
            "back to a problem, keep the problem and roll it out again.",
        )

    def roll_out(self, problems: Sequence[Problem], group_size: int | None = None) -> list[Group]:
        policy, size = self.policy, group_size or self.config.sampling.group_size
        seed = stream_seed(self.config.seed, "rollout", self._rollouts, self.ranks.index)
        self._rollouts += 1

        def sample_and_grade(own: Sequence[Problem]) -> list[Group]:
            prompts = [encode_prompt(policy.tokenizer, problem) for problem in own]
            sampled = self._sample_share(prompts, size, seed)
            start = now(policy.device)
            with self.stopwatch.part("verify"):
                scored = self.grader.grade(own, prompts, sampled, self._steps)
            self._verify_seconds += now(policy.device) - start
            return scored

        groups = self.ranks.deal(problems, sample_and_grade)
        self._sampled += groups
        return groups

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sampled]:
        start, size, seed = now(self.policy.device), self.config.sampling.group_size, self.ranks.own_seed(seed)
        sampled = self.ranks.deal(prompts, lambda own: self._sample_share(own, size, seed))
        return now(self.policy.device) - start, sampled

    def _sample_share(self, prompts: Sequence[Tokens], size: int, seed: int) -> list[list[Completion]]:
        sampled = sample_share(self.rollout, self.policy, prompts, self.rollout.sample, size, seed)
        return cut_at_stop_strings(sampled, self.policy.stop_rule(self.config.decoding))

    def learn(self, groups: Sequence[Group]) -> Learned:
        objective = self.update.objective
        rollout = make_batch(groups, objective, self.config.decoding.max_tokens, self.policy.device)
        if objective.config.beta and objective.config.kl_form == "reward":
            rollout = self._with_kl_in_rewards(rollout)
        steps = [self._ready(part, on_policy=index == 0) for index, part in enumerate(rollout.minibatches(objective))]
        tally = rollout.loss.tally
        taken: list[tuple[float, float]] = []  # the loss and the gradient's norm
        for iteration in range(objective.config.iterations):
            for index, batch in enumerate(steps):
                with self.policy.together():
                    output = self.update.backward(batch)
                observe(tally, objective, batch.loss, output, is_first_pass=iteration == 0)
                if not taken:  # it ran on the weights that sampled, so its log-probs are the old ones
                    steps[index] = batch.with_logps(old_logps=output.logprobs)
                    observe_gap(tally, batch.loss, output.logprobs, output.computed)
                elif iteration == 0 and batch.loss.old_logps is not None:
                    observe_gap(tally, batch.loss, batch.loss.old_logps, output.computed)
                loss = sum(self.ranks.gather(output.loss))
                taken.append((loss, self._step(loss)))
        metrics = observed(self.ranks.gather(tally.totals()))
        if (gap := metrics.pop("logprob_gap", None)) is not None:
            self._drift.check(gap, self.rollout.gap_bound)
        return Learned(*taken[0], sampled_entropy(groups, self.config.decoding), gap, metrics)

    def _ready(self, minibatch: Batch, on_policy: bool) -> Batch:
        """This rank's share of an optimizer step, with what must be scored before the weights move."""
        batch = self._own_share(minibatch)
        if self.config.objective.beta and batch.loss.ref_logps is None:
            batch = batch.with_logps(ref_logps=self._reference_logprobs(batch))
        if on_policy:
            return batch.with_logps(old_logps=None)
        if batch.loss.old_logps is not None:
            return batch
        with self.policy.together():
            return batch.with_logps(old_logps=self.update.trained_logprobs(batch))

    def _with_kl_in_rewards(self, rollout: Batch) -> Batch:
        """The advantages then depend on both models' log-probs, which the ranks score in shares."""
        rows = [row for group in rollout.groups()[self.ranks.index :: self.ranks.count] for row in group]
        own, (old, reference) = rollout.select(rows), rollout.loss.weights.new_zeros(2, *rollout.tokens.shape)
        old[rows], reference[rows] = _logprobs(self.update, own), self._reference_logprobs(own)
        self.ranks.add_up([old, reference])
        observe_whole_kl(rollout.loss.tally, rollout.loss, old, reference)
        loss = self.update.objective.with_kl_in_rewards(rollout.loss, (old - reference).sum(1))
        return replace(rollout, loss=loss).with_logps(old_logps=old, ref_logps=reference)

    def _step(self, loss: float) -> float:
        norm = summed_gradient_norm(self.policy, self.ranks, loss)
        with self.stopwatch.part("optimizer"):
            clipped_step(self.policy, self.optimizer, norm, self.config.optimizer.max_grad_norm)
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
            return _logprobs(self._reference, batch)
        with self.policy.model.disable_adapter():
            return _logprobs(self.update, batch)

    def state(self) -> dict[str, Any]:
        return {"rollouts": self._rollouts, "sampler": self.sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._rollouts = state["rollouts"]
        self.sampler.restore(state["sampler"])

    def close(self) -> None:
        self.rollout.close()
        self.grader.close()


def _logprobs(update: Update, batch: Batch) -> Tensor:
    with update.policy.together():
        return update.logprobs(batch)
