"""The whole steps of `make gpu-check`: a short run, and its last step taken again from the checkpoint before it."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ablation.bench.gpu_setup import random_prompts
from ablation.config import RunConfig, VerifierConfig
from ablation.gate.case import precision_name
from ablation.gate.results import Check, GateResult
from ablation.model.policy import Policy
from ablation.records import STEPS, Problem, StepRecord
from ablation.storage.files import read_lines
from ablation.training.run import train

_STEPS = 3
# Of the last step's own length. A GPU adds gradients in no fixed order; a lost optimizer state is off by about 1.
_RESUME_TOLERANCE = 0.1
_SAMPLED = "reward", "completion_length", "truncation_rate"


def starts_even(completion: str, answer: str) -> bool:
    """A verifier that a random model satisfies half of the time."""
    return int(completion.split()[0].strip("<>")) % 2 == 0


class _NoLimit:
    def spent(self) -> float:
        return 0.0

    def wall_seconds_left(self) -> float:
        return math.inf

    def stop_requested(self) -> bool:
        return False


class _Witness:
    """Notes where a run starts, and its weights before the last step."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.first_step = 0
        self.before_last: list[Tensor] = []

    def start(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        self.first_step = step

    def before_step(self, step: int, expected_seconds: float) -> None:
        if step == _STEPS - 1:
            self.before_last = _weights(self._policy)

    def after_step(self, record: StepRecord) -> None:
        pass


def check_steps(config: RunConfig, new_policy: Callable[[], Policy], prompt_tokens: int, folder: Path) -> GateResult:
    """Raises whatever stops a run, such as a gap between the engine's log-probs and the trainer's."""
    config = replace(
        config,
        verifier=VerifierConfig(target=f"{__name__}.{starts_even.__name__}"),
        budget=replace(config.budget, steps=_STEPS),
        runtime=replace(config.runtime, checkpoint_seconds=0.0),
    )

    def run() -> tuple[_Witness, list[Tensor], list[dict[str, Any]], str]:
        policy = new_policy()
        prompts = random_prompts(policy, _STEPS * config.sampling.prompts_per_step, prompt_tokens)
        problems = [Problem(str(index), policy.decode(prompt), "") for index, prompt in enumerate(prompts)]
        train(config, policy, problems, folder, _NoLimit(), observer=(witness := _Witness(policy)))
        return witness, _weights(policy), read_lines(folder / STEPS), precision_name(policy.precision)

    # No checkpoint follows a run's last step, so the second run finds the one before it.
    (alone, weights, steps, precision), (resumed, resumed_weights, resumed_steps, _) = run(), run()
    moved = _distance(weights, alone.before_last) or math.nan
    errors = {
        ("steps", "steps without a gradient"): _STEPS - sum(step["grad_norm"] > 0 for step in steps),
        ("resume", "steps lost"): _STEPS - 1 - resumed.first_step,
        ("resume", "restored weights"): _distance(resumed.before_last, alone.before_last),
        ("resume", "samples"): max(abs(resumed_steps[-1][key] - steps[-1][key]) for key in _SAMPLED),
    }
    checks = [Check.measured(*what, precision, error, 0.0) for what, error in errors.items()]
    error = _distance(resumed_weights, weights) / moved
    checks.append(Check.measured("resume", "weights after a step", precision, error, _RESUME_TOLERANCE))
    last = steps[-1]
    note = (
        f"The last step took {last['step_seconds']:.2f} s: {last['rollout_seconds']:.2f} s of rollout and "
        f"{last['update_seconds']:.2f} s of update. The mean log-prob gap was {last['logprob_gap']}."
    )
    return GateResult("trainer", config.trainer.name, tuple(checks), notes=(note,))


def _weights(policy: Policy) -> list[Tensor]:
    return [weight.detach().to("cpu", copy=True) for weight in policy.trainable().values()]


def _distance(these: list[Tensor], those: list[Tensor]) -> float:
    return math.hypot(*(float((one - other).norm()) for one, other in zip(these, those, strict=True)))
