"""Builds TRL's `GRPOTrainer` on a policy's weights, with timers around its phases.

Generation, advantages, the loss, accumulation and the training loop are all TRL's. The overrides below pass token ids
in, take times and samples out, and hold stops, minibatches and the entropy bonus to the run's definitions.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from ablation.config import RunConfig
from ablation.config.adapters import unstack
from ablation.model.device import now
from ablation.model.policy import Policy
from ablation.records import Completion, Group, Tokens
from ablation.rollout.generate import LogprobRecorder, stop_criteria
from ablation.rollout.vllm_engine import shared_engine, start_llm, stopping_by, wake
from ablation.training.trainer import Sampled
from ablation.training.trl_arm.settings import engine_settings


@dataclass(frozen=True)
class StepInput:
    """What one step works on."""

    prompts: Sequence[Tokens]
    score: Callable[[Sequence[int], Sampled], list[Group]]  # from the indices of some prompts, and their completions
    seed: int
    saved: Sequence[Group] | None = None  # train on these completions instead of sampling


class TimedGRPOTrainer(GRPOTrainer):
    """Its data set is one row for each prompt of a step, and holds that prompt's index in the current input."""

    def __init__(
        self, config: RunConfig, policy: Policy, optimizer: torch.optim.Optimizer, settings: dict[str, Any], folder: str
    ) -> None:
        self._stop_rule = policy.stop_rule(config.decoding)
        self.stops = sorted(self._stop_rule.tokens)
        self.device = policy.device
        # One autocast around a whole rollout casts each weight once, as in the native engines.
        self._generating = nullcontext if config.vllm else policy.autocast
        revision = policy.revision
        self._objective = config.objective
        arguments = GRPOConfig(
            output_dir=folder,
            generation_kwargs={"ignore_eos": True, "stop_token_ids": self.stops, "detokenize": False}
            if config.vllm
            else {"eos_token_id": self.stops, "use_cache": True},
            # TRL says that it ignores these, and then loads its reference model with them.
            model_init_kwargs={"revision": revision} if revision and config.objective.beta else None,
            **settings,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # a process holds one device, however many it can see
        tokenizer = copy.deepcopy(policy.tokenizer)
        tokenizer.pad_token = tokenizer.eos_token  # TRL takes a completion that ends on the pad token as finished
        self.engine_settings = engine_settings(config, policy)
        self.shared_engine = shared_engine(policy) if self.engine_settings else None
        with patch.object(vllm_generation, "LLM", self._engine, create=True):
            super().__init__(
                model=_twin(policy.model, tokenizer),
                reward_funcs=self._reward,
                args=arguments,
                train_dataset=Dataset.from_dict({"prompt": list(map(str, range(config.sampling.prompts_per_step)))}),
                processing_class=tokenizer,
                optimizers=(optimizer, None),
            )
        if self.ref_model is not None and unstack(config.model).adapters:  # it has loaded the model under them
            self.ref_model.load_state_dict(policy.model.state_dict())
        self.eos_token_ids = self.stops
        # TRL tells a truncated row by its last token, which says nothing once a stop can take several.
        self._masks_truncated_itself = arguments.mask_truncated_completions and self._stop_rule.transitions is not None
        self.mask_truncated_completions = arguments.mask_truncated_completions and not self._masks_truncated_itself
        self.remove_callback(PrinterCallback)

    def _engine(self, **arguments: Any) -> Any:
        """TRL has no keys for its engine's seed, dtype or revision. Give it the engine that `trainer=native` gets."""
        if not self.shared_engine:
            return start_llm(self.device, arguments | (self.engine_settings or {}))
        wake(self.shared_engine.llm)  # as TRL expects of a new one
        return self.shared_engine.llm

    def begin(self, step_input: StepInput) -> None:
        self.step_input = step_input
        self.groups: list[Group] = []
        self.rollout_seconds = self.verify_seconds = 0.0
        self.logprob_gaps: list[Tensor] = []  # |engine - trainer| of each token scored so far
        self.entropy_sums: list[Tensor] = []  # of each micro-batch so far

    def sample(self, prompts: Sequence[Tokens], seed: int) -> tuple[float, list[tuple[Completion, ...]]]:
        """A rollout alone: its seconds, and each prompt's completions."""
        rows = [list(prompt) for prompt in prompts for _ in range(self.num_generations)]
        sampled = self._timed_generation(seed, rows, None, {}, self.num_generations)
        return self.rollout_seconds, self._as_groups(sampled[0])

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict]:
        self._indices = [int(index) for index in prompts[:: self.num_generations]]
        return [list(self.step_input.prompts[int(index)]) for index in prompts], None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *arguments: Any) -> tuple[list, list | None, Any]:
        if self.step_input.saved is not None:
            saved = [completion for index in self._indices for completion in self.step_input.saved[index].completions]
            return [list(completion.tokens) for completion in saved], None, None
        return self._timed_generation(self.step_input.seed, prompt_ids, *arguments)

    def _timed_generation(self, seed: int, *arguments: Any) -> tuple[list, list | None, Any]:
        set_seed(seed % 2**32)  # so that a resumed run samples what an unbroken one would
        self._last_loaded_step = -1  # each rollout follows an update, whatever TRL's step counter says
        start = now(self.device)
        with self._generating():
            sampled = self._with_vllm(*arguments) if self.use_vllm else self._noting_logprobs(*arguments)
        # TRL keeps the first pad token after a stop string, which it takes for an EOS that was sampled.
        lengths = [self._stop_rule.length(row) for row in sampled[0]]
        rows, logprobs, sampling_mask = (_shortened(by_row, lengths) for by_row in sampled)
        self.rollout_seconds = now(self.device) - start
        return rows, logprobs, sampling_mask

    def _with_vllm(self, *arguments: Any) -> tuple[list, list, Any]:
        with stopping_by(self._stop_rule):
            return super()._generate_single_turn(*arguments)

    def _noting_logprobs(self, *arguments: Any) -> tuple[list, list, Any]:
        """TRL keeps no log-probs of its own generation. Those of one row a group show drift, and cost it little."""
        size, stock_generate = self.num_generations, self.model.generate
        recorder = LogprobRecorder(self.temperature, slice(None, None, size))

        def generate(**inputs: Any) -> Tensor:
            criteria = stop_criteria(self._stop_rule, self.device)
            output = stock_generate(
                **inputs, logits_processor=LogitsProcessorList([recorder]), stopping_criteria=criteria
            )
            recorder.note(output[:, -1])
            return output

        with patch.object(self.model, "generate", generate):
            rows, _, sampling_mask = super()._generate_single_turn(*arguments)
        noted = torch.cat(recorder.chosen, 1).tolist()
        logprobs = [[math.nan] * len(row) for row in rows]
        logprobs[::size] = [values[: len(row)] for values, row in zip(noted, rows[::size], strict=True)]
        return rows, logprobs, sampling_mask

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self._masks_truncated_itself:
            finished = [not completion.truncated for completion in chain(*self._sampled)]
            mask = batch["completion_mask"] * torch.tensor(finished, device=self.device)[:, None]
            batch |= {"completion_mask": mask, "num_items_in_batch": self.accelerator.gather(mask.sum()).sum()}
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        if self._objective.minibatches == 1:
            return super()._prepare_inputs(generation_batch)
        # TRL would deal rows to optimizer steps at random, and the run's minibatches are whole groups.
        with patch.object(grpo_trainer, "shuffle_sequence_dict", lambda rows: rows):
            return super()._prepare_inputs(generation_batch)

    def _token_share(self, inputs: dict[str, Any]) -> float:
        """A micro-batch's tokens, over the mean of those in its optimizer step."""
        count = self.args.gradient_accumulation_steps
        first = self._step % self.args.steps_per_generation // count * count
        own = sum(batch["completion_mask"].sum() for batch in self._buffered_inputs[first : first + count])
        mean = self.accelerator.gather(own).sum().clamp(min=1) / (count * self.accelerator.num_processes)
        return float(inputs["completion_mask"].sum() / mean)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if bonus := self._objective.entropy_bonus:  # TRL's is a mean of means, which depends on the micro-batches
            self.entropy_coef = bonus * self._token_share(inputs)
        loss = super()._compute_loss(model, inputs)
        self.entropy_sums.append(self._latest_entropies.float().where(inputs["completion_mask"].bool(), 0).sum())
        # With top-k or top-p, TRL's vLLM reports log-probs of another distribution than the trainer scores.
        # Planning refuses that, but a stored plan may have it.
        if "sampling_per_token_logps" in inputs and (not self.use_vllm or (self.top_k == 0 and self.top_p == 1)):
            gaps = (inputs["sampling_per_token_logps"] - self._latest_logprobs).abs()
            self.logprob_gaps.append(gaps[inputs["completion_mask"].bool() & ~gaps.isnan()])
        return loss

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> tuple:
        scores = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
        self._latest_logprobs = scores[0].detach()
        if scores[1] is not None:
            self._latest_entropies = scores[1].detach()
        return scores

    def _as_groups(self, rows: Sequence[Sequence[int]]) -> list[tuple[Completion, ...]]:
        completions = [Completion(tuple(row), truncated=not self._stop_rule.has_stopped(row)) for row in rows]
        size = self.num_generations
        return [tuple(completions[start : start + size]) for start in range(0, len(rows), size)]

    def _reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        start = now(self.device)
        self._sampled = self._as_groups(completion_ids)
        self.groups = self.step_input.score(self._indices, self._sampled)
        self.verify_seconds = now(self.device) - start
        return [reward for group in self.groups for reward in group.rewards]


def _shortened(by_row: list | None, lengths: Sequence[int | None]) -> Any:
    return by_row and [row[:length] for row, length in zip(by_row, lengths, strict=True)]


def _twin(model: Any, tokenizer: Any) -> Any:
    """The same weights in modules of their own, because TRL patches the forward pass and the configs of its model."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    twin.config.get_text_config().update(special)
    for module in twin.modules():
        # A fresh config keeps out the checkpoint's own sampling defaults.
        if "generation_config" in vars(module):
            module.generation_config = GenerationConfig(**special)
        # TRL switches off `nn.Dropout`, but attention layers keep their rate as a number.
        for name, value in list(vars(module).items()):
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    return twin
