"""The baseline engine: transformers' own `generate`, on left-padded batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from ablation.config import DecodingConfig
from ablation.config.options import TransformersOption
from ablation.errors import Diverged
from ablation.model.policy import Policy
from ablation.model.prefix_tree import uploaded
from ablation.model.stops import START, STOPPED, StopRule
from ablation.records import Completion, Tokens
from ablation.rollout.engine import Rollout


class LogprobRecorder(LogitsProcessor):
    """Keeps the chosen tokens' log-probs without keeping every step's logits. It runs before top-k and top-p."""

    def __init__(self, temperature: float, rows: slice = slice(None)) -> None:
        self._temperature, self._rows = temperature, rows
        self._latest: Tensor | None = None
        self.chosen: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.note(input_ids[:, -1])
        self._latest = (scores[self._rows] / self._temperature).log_softmax(-1)
        if self._latest[:, 0].isnan().any():
            raise Diverged("The model's logits are not finite.")
        return scores

    def note(self, tokens: Tensor) -> None:
        if self._latest is not None:
            self.chosen.append(self._latest.gather(1, tokens[self._rows, None]))


class _EntropyRecorder(LogprobRecorder):
    def __init__(self, temperature: float) -> None:
        super().__init__(temperature)
        self.entropies: list[Tensor] = []

    def note(self, tokens: Tensor) -> None:
        super().note(tokens)
        if self._latest is not None:  # a banned token gives 0 * -inf
            self.entropies.append(-self._latest.exp().mul_(self._latest).nansum(-1, keepdim=True))


class _StopStrings(StoppingCriteria):
    """It serves one call of `generate`, which asks it once after each new token."""

    def __init__(self, transitions: np.ndarray, device: torch.device) -> None:
        self._transitions = uploaded(transitions, device)
        self._states = torch.full((1,), START, device=device)

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        self._states = self._transitions[self._states, input_ids[:, -1]].long()
        return self._states == STOPPED


def stop_criteria(rule: StopRule, device: torch.device) -> StoppingCriteriaList:
    """What `generate` needs beside `rule.tokens` as its EOS ids. It pads a row that has stopped, so cut the rows."""
    return StoppingCriteriaList([] if rule.transitions is None else [_StopStrings(rule.transitions, device)])


class TransformersRollout(Rollout):
    def __init__(
        self, policy: Policy, decoding: DecodingConfig, seed: int, max_rows: int = TransformersOption.max_rows
    ) -> None:
        super().__init__(policy, decoding, seed)
        self._max_rows = TransformersOption(max_rows=max_rows).max_rows

    def sample(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        decoding, device = self.decoding, self.policy.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            flat = self._generate(
                [prompt for prompt in prompts for _ in range(samples)],
                do_sample=True,
                temperature=decoding.temperature,
                top_k=decoding.top_k,
                top_p=decoding.top_p,
            )
        return [flat[start : start + samples] for start in range(0, len(flat), samples)]

    def sample_with_greedy(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        """As `sample`, with each prompt's greedy completion last."""
        greedy = self._generate(prompts, do_sample=False)
        sampled = self.sample(prompts, samples, seed) if samples else [[] for _ in prompts]
        return [[*group, last] for group, last in zip(sampled, greedy, strict=True)]

    def _generate(self, prompts: Sequence[Tokens], **sampling: Any) -> list[Completion]:
        settings = GenerationConfig(
            max_new_tokens=self.decoding.max_tokens,
            eos_token_id=sorted(self.stop_tokens) or None,
            pad_token_id=0,
            use_cache=True,
            **sampling,
        )
        # Whatever is left unset is filled in from the model's own settings, so those have to go.
        model = self.policy.causal_lm
        checkpoint_settings, model.generation_config = model.generation_config, settings
        try:
            batches = (prompts[start : start + self._max_rows] for start in range(0, len(prompts), self._max_rows))
            return [completion for batch in batches for completion in self._generate_batch(batch)]
        finally:
            model.generation_config = checkpoint_settings

    def _generate_batch(self, prompts: Sequence[Tokens]) -> list[Completion]:
        width, device = max(map(len, prompts)), self.policy.device
        inputs = torch.tensor([(0,) * (width - len(prompt)) + tuple(prompt) for prompt in prompts], device=device)
        starts = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
        recorder, rule = _EntropyRecorder(self.decoding.temperature), self.stop_rule
        with self.policy.autocast():
            output = self.policy.causal_lm.generate(
                input_ids=inputs,
                attention_mask=(torch.arange(width, device=device) >= starts[:, None]).long(),
                logits_processor=LogitsProcessorList([recorder]),
                stopping_criteria=stop_criteria(rule, device),
            )
        recorder.note(output[:, -1])
        scores = torch.stack([torch.cat(recorder.chosen, 1), torch.cat(recorder.entropies, 1)], 1)
        rows = zip(output[:, width:].tolist(), scores.tolist(), strict=True)
        return [rule.cut(Completion(tuple(tokens), True, *map(tuple, own))) for tokens, own in rows]
