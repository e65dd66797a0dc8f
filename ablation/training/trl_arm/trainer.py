"""`trainer=trl`: the stock `GRPOTrainer` as an arm, on the prompts, verifier and allowance of every other arm."""

from collections.abc import Iterator, Sequence
from typing import Any

import trl

from ablation.config import RunConfig
from ablation.config.support import check_runnable
from ablation.model.policy import Policy
from ablation.records import Group, Problem, Tokens
from ablation.rewards.grader import Grader
from ablation.sampling.uniform import UniformSampler
from ablation.stats.seeds import stream_seed
from ablation.storage.files import write_json
from ablation.tasks.prompts import encode_prompt
from ablation.training.progress import Progress
from ablation.training.ranks import Ranks
from ablation.training.trainer import Learned, Sampled, Score, StepWork, Trainer
from ablation.training.trl_arm.loop import TrlLoop
from ablation.training.trl_arm.stock import StepInput

TRL_RECORD = "trl.json"
SIZING_PROMPTS = 64


class TrlTrainer(Trainer):
    def __init__(
        self, config: RunConfig, policy: Policy, problems: Sequence[Problem], micro_batch: int | None = None
    ) -> None:
        """`micro_batch` reaches TRL through `config`, with the rest of its settings."""
        check_runnable(config)
        super().__init__(config, policy, problems)
        self._ranks = Ranks.current()
        self._sampler = UniformSampler(self.problems, config.sampling, config.seed)
        self._grader = Grader(config, policy, self.problems)
        if sizing := self.problems[:SIZING_PROMPTS]:
            self.prepare(max(len(encode_prompt(policy.tokenizer, problem)) for problem in sizing))

    def prepare(self, prompt_tokens: int) -> None:
        self._loop = TrlLoop(self.config, self.policy, self.optimizer, prompt_tokens)

    def train(self, progress: Progress) -> None:
        if self._ranks.is_main:
            stock = self._loop.stock
            record = {
                "trl_version": trl.__version__,
                "settings": self._loop.settings | {"generation_kwargs": stock.args.generation_kwargs},
                "optimizer": self.config.optimizer,
                "engine": stock.engine_settings,
            }
            write_json(progress.folder / TRL_RECORD, record)
        self._loop.run(self._inputs(progress), progress.record)

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, Sampled]:
        return self._loop.stock.sample(prompts, seed)

    def learn(self, groups: Sequence[Group]) -> Learned:
        work = self._loop.learn(groups)
        return Learned(work.loss, work.grad_norm, work.entropy, work.logprob_gap, work.metrics)

    def timed_learn(self, groups: Sequence[Group]) -> float:
        """Without the set-up of TRL's loop, which a run pays once."""
        return self._loop.learn(groups).update_seconds

    def step(self, prompts: Sequence[Tokens], score: Score, seed: int) -> StepWork:
        return self._loop.step(prompts, score, seed)

    def state(self) -> dict[str, Any]:
        return {"sampler": self._sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._sampler.restore(state["sampler"])

    def close(self) -> None:
        if hasattr(self, "_loop"):
            self._loop.close()
        self._grader.close()

    def _inputs(self, progress: Progress) -> Iterator[StepInput]:
        while progress.next_step():
            yield self._input_for(self._sampler.draw(self.config.sampling.prompts_per_step), progress.step)

    def _input_for(self, problems: Sequence[Problem], step: int) -> StepInput:
        prompts = [encode_prompt(self.policy.tokenizer, problem) for problem in problems]

        def score(indices: Sequence[int], sampled: Sampled) -> list[Group]:
            return self._grader.grade([problems[i] for i in indices], [prompts[i] for i in indices], sampled, step)

        return StepInput(prompts, score, stream_seed(self.config.seed, "rollout", step, self._ranks.index))
