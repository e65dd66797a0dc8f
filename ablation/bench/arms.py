"""Times a study's stage-1 arms side by side: rollouts from the same weights and prompts, updates on the same batches.

Arms that differ only in their update share one timing of their rollout, and the other way round. That saves budget,
and keeps the noise of identical code out of their ratio.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ablation.bench.apart import Apart
from ablation.bench.contender import Contender, for_timing
from ablation.bench.heads import HeadGoal, time_heads
from ablation.bench.timing import ArmTiming, HeadTiming
from ablation.bench.workload import Workload, draw_task
from ablation.config import RunConfig
from ablation.files import digest
from ablation.model.device import prepare_process
from ablation.model.policy import Policy, load_policy
from ablation.records import Group
from ablation.rewards.grader import Grader
from ablation.tasks.store import read_train
from ablation.training.support import PLAIN_ROLLOUT, plain_config, uses_trl, uses_vllm
from ablation.training.trainer import build_optimizer


@dataclass
class _Phase:
    """One implementation of the rollout or of the update."""

    config: RunConfig
    contender: Any = None
    seconds: list[float] = field(default_factory=list)
    error: str | None = None


def time_arms(
    configs: dict[str, RunConfig], data: Path, repeats: int, goal: HeadGoal
) -> tuple[dict[str, ArmTiming], dict[str, HeadTiming]]:
    """Whole steps, then heads by themselves. An arm that raises gets its `error`, and the others go on."""
    if not configs:
        return {}, {}
    configs = {arm: for_timing(config) for arm, config in configs.items()}
    rollouts = _shared_phases({arm: _for_sampling(config) for arm, config in configs.items()}, _rollout_parts)
    updates = _shared_phases({arm: replace(c, rollout=PLAIN_ROLLOUT) for arm, c in configs.items()}, _update_parts)
    base = next(iter(configs.values()))
    policy = load_policy(base.model, base.runtime, base.seed)
    workloads = draw_task(base, policy, read_train(data), repeats)
    batches = _measure(base, policy, workloads, _distinct(rollouts), _distinct(updates))
    steps = {arm: _timing(rollouts[arm], updates[arm]) for arm in configs}
    timed = {arm: config for arm, config in configs.items() if not steps[arm].error}
    return steps, time_heads(timed, policy, batches, goal)


def _measure(
    base: RunConfig, policy: Policy, workloads: Sequence[Workload], rollouts: list[_Phase], updates: list[_Phase]
) -> list[list[Group]]:
    """Returns the batch of each repeat."""
    batches = []
    optimizer = build_optimizer(base.optimizer, policy)  # its state is twice the model, so there is only one
    longest = max(len(prompt) for workload in workloads for prompt in workload.prompts)

    @contextmanager
    def blaming(phase: _Phase) -> Iterator[None]:
        try:
            yield
        except Exception:
            phase.error = traceback.format_exc()
            optimizer.zero_grad()
        torch.cuda.empty_cache()  # an engine's process needs the room, and TRL starts each turn without a cache anyway

    with ExitStack() as stack:
        grader = stack.enter_context(closing(Grader(base, policy, workloads[0].problems)))
        for phase, is_rollout in [*((each, True) for each in rollouts), *((each, False) for each in updates)]:
            with blaming(phase):
                if uses_vllm(phase.config):  # a process has room for one engine
                    phase.contender = Apart(_load_contender, phase.config, longest)
                else:
                    phase.contender = Contender(phase.config, policy, optimizer, longest)
                stack.callback(phase.contender.close)
                phase.contender.warm_up(workloads[0].prompts, is_rollout, not is_rollout)
        for repeat, workload in enumerate(workloads):
            batch: list[Group] = []
            for phase in _in_turn(rollouts, repeat):
                sampled = []
                with blaming(phase):
                    seconds, sampled = phase.contender.sample(workload.prompts, workload.seed)
                    phase.seconds.append(seconds)
                if sampled and not batch:
                    batch = grader.grade(workload.problems, workload.prompts, sampled)
            for phase in _in_turn(updates, repeat) if batch else ():
                with blaming(phase):
                    phase.seconds.append(phase.contender.learn(batch))
            batches.append(batch)
    return batches


def _load_contender(config: RunConfig, prompt_tokens: int) -> Contender:
    prepare_process(config.runtime)
    policy = load_policy(config.model, config.runtime, config.seed)
    return Contender(config, policy, build_optimizer(config.optimizer, policy), prompt_tokens)


def _for_sampling(config: RunConfig) -> RunConfig:
    """So that a fault in one arm's update is not blamed on a rollout that others share."""
    config = replace(config, objective=replace(config.objective, beta=0.0))  # which spares a reference model
    return config if uses_trl(config) else plain_config(config)


def _rollout_parts(config: RunConfig) -> list[object]:
    return ["trl", config.rollout if uses_vllm(config) else None] if uses_trl(config) else [config.rollout]


def _update_parts(config: RunConfig) -> list[object]:
    return [config.trainer, config.update, None if uses_trl(config) else config.kernel]


def _shared_phases(configs: dict[str, RunConfig], parts: Callable[[RunConfig], list[object]]) -> dict[str, _Phase]:
    phases: dict[str, _Phase] = {}
    return {arm: phases.setdefault(digest(parts(config)), _Phase(config)) for arm, config in configs.items()}


def _distinct(phases: dict[str, _Phase]) -> list[_Phase]:
    return list({id(phase): phase for phase in phases.values()}.values())


def _in_turn(phases: list[_Phase], repeat: int) -> list[_Phase]:
    """Those that still work, with another going first in each repeat."""
    first = repeat % len(phases)
    return [phase for phase in phases[first:] + phases[:first] if phase.error is None]


def _timing(rollout: _Phase, update: _Phase) -> ArmTiming:
    error = rollout.error or update.error
    return ArmTiming(error=error) if error else ArmTiming(tuple(rollout.seconds), tuple(update.seconds))
