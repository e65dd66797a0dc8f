"""One contender on one shape. It lives in a process of its own, so the process's peak memory is the contender's."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ablation.bench.contender import Contender
from ablation.bench.workload import EndlessPolicy, Workload, forced, verified
from ablation.config import RunConfig
from ablation.model.device import peak_memory_mb, prepare_process
from ablation.model.policy import load_policy
from ablation.records import Group
from ablation.rewards.grader import Grader
from ablation.training.trainer import build_optimizer


class Turn(NamedTuple):
    seconds: dict[str, float]  # by phase
    groups: Sequence[Group]


class ContenderProcess:
    def __init__(self, config: RunConfig, workloads: Sequence[Workload]) -> None:
        prepare_process(config.runtime)
        policy = load_policy(config.model, config.runtime, config.seed)
        self._grader = Grader(config, policy, workloads[0].problems) if workloads[0].problems else None
        self._policy = policy if self._grader else EndlessPolicy(policy.model, policy.tokenizer, policy.precision)
        self._workloads = workloads
        longest = max(len(prompt) for workload in workloads for prompt in workload.prompts)
        self._contender = Contender(config, self._policy, build_optimizer(config.optimizer, policy), longest)

    def warm_up(self, kind: str) -> None:
        with self._contender.turn():
            self._contender.warm_up(self._workloads[0].prompts, rollout=kind != "update", update=kind != "rollout")

    def step(self, repeat: int) -> Turn:
        workload = self._workloads[repeat]
        score = partial(verified, self._grader, workload) if self._grader else partial(forced, workload)
        with self._contender.turn():
            work = self._contender.step(workload.prompts, score, workload.seed)
        seconds = {"rollout": work.rollout_seconds, "verify": work.verify_seconds, "update": work.update_seconds}
        return Turn(seconds | {"step": sum(seconds.values())}, work.groups)

    def rollout(self, repeat: int) -> Turn:
        workload = self._workloads[repeat]
        with self._contender.turn():
            seconds, sampled = self._contender.sample(workload.prompts, workload.seed)
        return Turn({"rollout": seconds}, [forced(workload, index, rows) for index, rows in enumerate(sampled)])

    def update(self, groups: Sequence[Group]) -> Turn:
        with self._contender.turn():
            return Turn({"update": self._contender.learn(groups)}, groups)

    def peak_memory_mb(self) -> float:
        return peak_memory_mb(self._policy.device)

    def close(self) -> None:
        self._contender.close()
        if self._grader:
            self._grader.close()
