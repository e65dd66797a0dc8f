"""`trainer=trl`: the stock `GRPOTrainer` as an arm, on the prompts, verifier and allowance of every other arm."""

from collections.abc import Iterator, Sequence
from typing import Any

import trl

from ablation.config import RunConfig
from ablation.files import write_json
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Problem
from ablation.sampling.uniform import UniformSampler
from ablation.seeds import stream_seed
from ablation.tasks.prompts import encode_prompt
from ablation.tasks.scoring import Scorer
from ablation.training.ranks import Ranks
from ablation.training.support import check_supported
from ablation.training.trainer import Progress, Trainer
from ablation.training.trl_loop import TrlLoop
from ablation.training.trl_stock import Job

TRL_RECORD = "trl.json"
SIZING_PROMPTS = 64


class TrlTrainer(Trainer):
    def __init__(
        self, config: RunConfig, policy: Policy, problems: Sequence[Problem], micro_batch: int | None = None
    ) -> None:
        """`micro_batch` reaches TRL through `config`, with the rest of its settings."""
        check_supported(config)
        super().__init__(config, policy, problems)
        self._ranks = Ranks.current()
        self._sampler = UniformSampler(problems, config.sampling, config.seed)
        longest = max(len(encode_prompt(policy.tokenizer, problem)) for problem in problems[:SIZING_PROMPTS])
        self._loop = TrlLoop(config, policy, self.optimizer, longest)
        self._scorer = Scorer(config.verifier, config.seed, training=True)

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
        self._loop.run(self._jobs(progress), progress.record)

    def state(self) -> dict[str, Any]:
        return {"sampler": self._sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._sampler.restore(state["sampler"])

    def close(self) -> None:
        self._loop.close()
        self._scorer.close()

    def _jobs(self, progress: Progress) -> Iterator[Job]:
        while progress.next_step():
            problems = self._sampler.draw(self.config.sampling.prompts_per_step)
            yield self._job(problems, stream_seed(self.config.seed, "rollout", progress.step, self._ranks.index))

    def _job(self, problems: Sequence[Problem], seed: int) -> Job:
        prompts = [encode_prompt(self.policy.tokenizer, problem) for problem in problems]

        def score(index: int, completions: Sequence[Completion]) -> Group:
            texts = [None if row.truncated else self.policy.decode(row.tokens) for row in completions]
            return Group(
                problems[index], prompts[index], tuple(completions), *self._scorer.score(problems[index], texts)
            )

        return Job(prompts, score, seed)
