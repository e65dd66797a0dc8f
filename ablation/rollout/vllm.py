"""Rollouts from a vLLM engine that lives in the trainer's process and on its device."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ablation.config import DecodingConfig
from ablation.model.policy import Policy
from ablation.records import Completion, Tokens
from ablation.rollout.drift import rounding_error
from ablation.rollout.engine import Rollout
from ablation.rollout.vllm_limits import VllmOptions, logprobs_mode
from ablation.seeds import stream_seed


class VllmRollout(Rollout):
    def __init__(self, policy: Policy, decoding: DecodingConfig, seed: int, **options: Any) -> None:
        super().__init__(policy, decoding, seed)
        settings = VllmOptions.read(options)
        prepare_environment()
        from vllm import LLM

        self.gap_bound = gap_bound(policy, decoding, settings)
        self._sleeps = settings.sleep
        self._loaded_version: int | None = None  # the engine starts from the files, which the policy may have left
        self._shares_process_group = torch.distributed.is_initialized()
        self._llm = LLM(
            **engine_arguments(policy, decoding, seed, settings),
            logprobs_mode=logprobs_mode(decoding),
            enable_prefix_caching=True,
            skip_tokenizer_init=True,
        )
        self._sleep()

    def sample(self, prompts: Sequence[Tokens], samples: int, seed: int) -> list[list[Completion]]:
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        parameters = [self._parameters(samples, stream_seed(seed, index)) for index in range(len(prompts))]
        self._wake()
        try:
            results = self._llm.generate(requests, parameters, use_tqdm=False)
        finally:
            self._sleep()
        return [[self._completion(output) for output in result.outputs] for result in results]

    def close(self) -> None:
        # vLLM's shutdown also destroys the default process group, which the ranks of a run still need.
        if self._llm is not None and not self._shares_process_group:
            self._llm.llm_engine.engine_core.shutdown()
        self._llm = None

    def sync_weights(self) -> None:
        """Copy the policy's weights into the engine."""
        self._llm.apply_model(lambda model: model.load_weights(merged_weights(self.policy)))

    def _wake(self) -> None:
        if self._sleeps:
            torch.cuda.empty_cache()  # the engine can only map memory that torch has handed back
            self._llm.wake_up(tags=["weights"])
        if self._loaded_version != self.policy.version:
            self.sync_weights()
            if not self._llm.reset_prefix_cache():
                raise RuntimeError("vLLM kept its prefix cache, which holds the old weights' keys and values.")
            self._loaded_version = self.policy.version
        if self._sleeps:
            self._llm.wake_up(tags=["kv_cache"])

    def _sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=2)  # discards the weights: the next update makes them stale anyway
            self._loaded_version = None

    def _parameters(self, samples: int, seed: int) -> Any:
        from vllm import SamplingParams

        return SamplingParams(
            n=samples,
            seed=seed,
            temperature=self.decoding.temperature,
            top_k=self.decoding.top_k,
            top_p=self.decoding.top_p,
            max_tokens=self.decoding.max_tokens,
            stop_token_ids=sorted(self.stop_tokens),
            ignore_eos=True,  # the policy's stop tokens hold every EOS
            logprobs=0,
            detokenize=False,
        )

    def _completion(self, output: Any) -> Completion:
        tokens = tuple(output.token_ids)
        logprobs = tuple(scores[token].logprob for token, scores in zip(tokens, output.logprobs, strict=True))
        return Completion(tokens, truncated=tokens[-1] not in self.stop_tokens, logprobs=logprobs)


def prepare_environment() -> None:
    """Call before an engine is built."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, weights are copied on the device
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def engine_arguments(policy: Policy, decoding: DecodingConfig, seed: int, options: VllmOptions) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that `trainer=native` and `trainer=trl` have in common."""
    longest = decoding.max_prompt_tokens + decoding.max_tokens
    several_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return {
        "model": policy.causal_lm.name_or_path,
        "revision": policy.revision,
        "dtype": str(policy.precision).removeprefix("torch."),
        "seed": seed % 2**32,
        "max_model_len": min(longest, getattr(policy.architecture, "max_position_embeddings", longest)),
        "gpu_memory_utilization": options.memory_fraction,
        "enable_sleep_mode": options.sleep and policy.device.type == "cuda",
        "enforce_eager": options.eager,
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "distributed_executor_backend": "external_launcher" if several_ranks else "uni",
    }


@torch.no_grad()
def merged_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """The weights under the stock model's names. LoRA is added to a copy, because merging and unmerging would drift."""
    for name, parameter in policy.causal_lm.named_parameters():
        layer, adapted, kind = name.rpartition(".base_layer.")
        if adapted:
            lora = policy.causal_lm.get_submodule(layer)
            deltas = map(lora.get_delta_weight, lora.active_adapters) if kind == "weight" else ()
            yield f"{layer}.{kind}", sum(deltas, parameter.detach())
        elif ".lora_" not in name:
            yield name, parameter.detach()


def gap_bound(policy: Policy, decoding: DecodingConfig, options: VllmOptions) -> float:
    return math.inf if options.gap_factor is None else options.gap_factor * rounding_error(policy, decoding.temperature)
