"""The gate of `trainer`: whole updates on a fixed batch, against the native loop with nothing fast in it.

Both trainers go through their own code up to the optimizer, which only notes their gradient and then moves the weights
by fixed random noise. So the second step is off policy by the same amount for both, and clips.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ablation.config import Component, DecodingConfig, RewardConfig, RunConfig
from ablation.config.options import TransformersOption, TrlOption, UniformOption
from ablation.gate.reference import norm, restored_weights
from ablation.gate.results import Check
from ablation.model.policy import Policy
from ablation.model.sharding import whole
from ablation.model.stops import StopRule
from ablation.records import Completion, Group, Tokens
from ablation.training.batch import make_batch
from ablation.training.trainer import build_trainer
from ablation.training.update import build_update

CASES = ("on policy", "off policy")
LOG_RATIO = 0.3  # the mean change of a log-prob in one move: past the usual clip range for about half the tokens
TRIAL_MOVE = 0.003

Gradient = list[Tensor]  # one for each trainable parameter


def check_trainer(
    config: RunConfig, policy: Policy, groups: Sequence[Group], cases: Sequence[str] = CASES
) -> list[Check]:
    """`cases` names the optimizer steps. `policy` must hold the weights of `model.name`, which TRL loads again as its
    reference, and is left unchanged.
    """
    policy = Policy(policy.model, policy.tokenizer, torch.float32)
    rule, spelled = policy.stop_rule(config.decoding), _spelled_stop(policy, config.decoding)
    groups = [_as_trl_reads_it(group, rule, spelled) for group in groups]
    # Two optimizer steps at most, since each gradient is kept: two minibatches if the run has any, or two iterations.
    minibatches = min(config.objective.minibatches, len(cases), len(groups))
    groups = groups[: len(groups) // minibatches * minibatches]
    config = replace(config, objective=replace(config.objective, minibatches=minibatches))
    plain = config.plain()
    move = move_size(plain, policy, groups)
    iterations, gate = len(cases) // minibatches, config.gate
    expected, found = (gradients(side, policy, groups, move, iterations) for side in (plain, config))
    errors, own = list(map(gradient_error, found, expected)), [0.0] * len(cases)
    del found
    # Within the floor, the plain loop's own rounding cannot matter. Only beyond it is float64 worth its cost.
    if any(error > gate.model_floor for error in errors):
        with _in_float64(policy) as exact:
            own = list(map(gradient_error, expected, gradients(plain, exact, groups, move, iterations)))
    return [
        Check.measured(case, "parameter gradients", "fp32", error, gate.model_floor + gate.reference_factor * rounding)
        for case, error, rounding in zip(cases, errors, own, strict=True)
    ]


@contextmanager
def _in_float64(policy: Policy) -> Iterator[Policy]:
    try:
        yield Policy(policy.model.double(), policy.tokenizer, torch.float64)
    finally:
        policy.model.float()


def gradients(
    config: RunConfig, policy: Policy, groups: Sequence[Group], move: float, iterations: int = len(CASES)
) -> list[Gradient]:
    """The unclipped gradient of each optimizer step. Each is one move further from the reference model."""
    sampling = replace(config.sampling, prompts_per_step=len(groups), group_size=len(groups[0].completions))
    config = replace(
        config,
        rollout=Component.shipped(TransformersOption),
        # The groups are given, so there is no engine to correct for.
        objective=replace(config.objective, iterations=iterations, importance_cap=None),
        sampling=sampling.using(UniformOption),
        reward=RewardConfig(),
        optimizer=replace(config.optimizer, max_grad_norm=torch.finfo(torch.float32).max),
        runtime=replace(config.runtime, devices=1, nodes=1),
    )
    if config.trainer.option is TrlOption:  # at least two micro-batches, so that its accumulation is checked too
        rows = math.gcd(config.trainer.options.get("micro_batch") or 0, sampling.group_size)
        config = replace(config, trainer=replace(config.trainer, options={"micro_batch": rows}))
    with restored_weights(policy) as shake:
        recorder = _Recorder(policy, lambda: shake(move))
        with closing(build_trainer(config, policy, [], recorder)) as trainer:
            trainer.prepare(max(len(group.prompt) for group in groups))
            shake(move)
            trainer.learn(groups)
    return recorder.gradients


def move_size(config: RunConfig, policy: Policy, groups: Sequence[Group]) -> float:
    """The relative change of the weights that changes this model's log-probs by `LOG_RATIO`."""
    update = build_update(replace(config, objective=replace(config.objective, mask_truncated=False)), policy)
    batch = make_batch(groups, update.objective, config.decoding.max_tokens, policy.device)
    before = update.logprobs(batch)
    with restored_weights(policy) as shake:
        shake(TRIAL_MOVE)
        change = float((update.logprobs(batch) - before)[batch.loss.mask].abs().mean())
    return TRIAL_MOVE * LOG_RATIO / max(change, TRIAL_MOVE)


def gradient_error(found: Gradient, expected: Gradient) -> float:
    """The relative L2 error. NaN if there is no gradient to compare, which must not pass for agreement."""
    error = math.hypot(*(norm(one - other) for one, other in zip(found, expected, strict=True)))
    return error / (math.hypot(*map(norm, expected)) or math.nan)


class _Recorder(torch.optim.Optimizer):
    def __init__(self, policy: Policy, move: Callable[[], None]) -> None:
        self._weights, self._move = list(policy.trainable().values()), move
        self.gradients: list[Gradient] = []
        super().__init__(self._weights, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        # Both trainers drop a gradient after the step, so there is no need to copy it.
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights]
        self.gradients.append([whole(part).cpu() for part in parts])
        self._move()


def _spelled_stop(policy: Policy, decoding: DecodingConfig) -> Tokens:
    """One of the run's stop strings as several tokens, or () if none is encoded so."""
    rule = policy.stop_rule(decoding)
    spellings = (tuple(policy.tokenizer.encode(stop, add_special_tokens=False)) for stop in decoding.stop)
    return next((own for own in spellings if 1 < len(own) <= decoding.max_tokens and rule.length(own) == len(own)), ())


def _as_trl_reads_it(group: Group, rule: StopRule, spelled: Tokens) -> Group:
    """TRL tells a finished completion by its tokens, and gives equal rewards other than 0 a rounding gradient.

    A finished row that has room for it ends on `spelled`, so that a trainer which masks such a row fails.
    """

    def consistent(row: Completion) -> Completion:
        tokens = row.tokens
        if not (row.truncated or rule.has_stopped(tokens)):
            ending = spelled if spelled and len(tokens) > 1 else (min(rule.tokens),)
            tokens = (*tokens[: -len(ending)], *ending)
        return Completion(tokens, truncated=not rule.has_stopped(tokens))

    rewards = group.rewards if group.has_contrast else (0.0,) * len(group.rewards)
    return replace(group, completions=tuple(map(consistent, group.completions)), rewards=rewards)
