"""Rollouts from a vLLM engine that lives in the trainer's process and on its device."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ablation.config import DecodingConfig
from ablation.config.options import VllmOption
from ablation.model.policy import Policy
from ablation.model.stops import StopRule
from ablation.records import Completion, Tokens
from ablation.rollout.drift import rounding_error
from ablation.rollout.engine import Rollout
from ablation.rollout.vllm_engine import VllmEngine, engine_arguments
from ablation.rollout.vllm_shared import shared_engine
from ablation.rollout.vllm_stops import stopping_by
from ablation.stats.seeds import stream_seed


class VllmRollout(Rollout):
    has_own_weights = True

    def __init__(self, policy: Policy, decoding: DecodingConfig, seed: int, **options: Any) -> None:
        super().__init__(policy, decoding, seed)
        settings = VllmOption.of(options)
        self.gap_bound = gap_bound(policy, decoding, settings)
        own = {
            "logprobs_mode": VllmOption.logprobs_mode(decoding),
            "enable_prefix_caching": True,
            "skip_tokenizer_init": True,
        }
        self._shared = shared_engine(policy)
        self._engine = self._shared or VllmEngine(
            policy, engine_arguments(policy, decoding, seed, settings) | own, settings.sleep
        )

    def sample(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        if not (prompts or self.policy.is_sharded):
            return []
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        parameters = [
            sampling_parameters(self.decoding, self.stop_tokens, n=samples, seed=stream_seed(seed, index), logprobs=0)
            for index in range(len(prompts))
        ]
        rule = self.stop_rule
        with self._engine.awake(self.sync_weights), stopping_by(rule):
            results = self._engine.llm.generate(requests, parameters, use_tqdm=False) if prompts else []
        return [[as_completion(output, rule) for output in result.outputs] for result in results]

    def close(self) -> None:
        if not self._shared:
            self._engine.close()

    def sync_weights(self) -> None:
        """Copy the policy's weights into the engine."""
        self._engine.sync_weights()


def sampling_parameters(decoding: DecodingConfig, stop_tokens: Collection[int], **own: Any) -> Any:
    from vllm import SamplingParams

    usual = {
        "temperature": decoding.temperature,
        "top_k": decoding.top_k,
        "top_p": decoding.top_p,
        "max_tokens": decoding.max_tokens,
        "stop_token_ids": sorted(stop_tokens),
        "ignore_eos": True,  # the policy's stop tokens hold every EOS
        "detokenize": False,
    }
    return SamplingParams(**usual | own)


def as_completion(output: Any, rule: StopRule) -> Completion:
    tokens = tuple(output.token_ids)
    scored = zip(tokens, output.logprobs, strict=True) if output.logprobs else ()
    logprobs = tuple(scores[token].logprob for token, scores in scored)
    return rule.cut(Completion(tokens, truncated=True, logprobs=logprobs))


def gap_bound(policy: Policy, decoding: DecodingConfig, options: VllmOption) -> float:
    return math.inf if options.gap_factor is None else options.gap_factor * rounding_error(policy, decoding.temperature)
