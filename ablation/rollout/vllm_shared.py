"""Under `eval.engine=vllm`, the one engine that a run samples and is evaluated with. A GPU has room for no second."""

from dataclasses import replace
from functools import cached_property

import torch

from ablation.config import RunConfig
from ablation.config.options import VllmOption
from ablation.model.policy import Policy
from ablation.rollout.vllm_engine import VllmEngine, engine_arguments

_CACHE_SHARE, _LARGEST_SHARE = 0.1, 0.9  # of a GPU


class SharedEngine:
    """It starts when it is first used, so whichever of training and evaluation needs it first pays for that."""

    def __init__(self, config: RunConfig, policy: Policy) -> None:
        self.config, self.policy = config, policy

    @cached_property
    def engine(self) -> VllmEngine:
        config, policy = self.config, self.policy
        training, samples = config.for_training().decoding, config.vllm
        options = samples or self._options_for_evaluation()
        longest = max(config.decoding.max_tokens, training.max_tokens if samples else 0)
        arguments = engine_arguments(policy, replace(training, max_tokens=longest), config.seed, options)
        if samples and config.trainer.option.has_own_parts:  # TRL wakes it only if it can really sleep
            return VllmEngine(
                policy, arguments | {"logprobs_mode": "processed_logprobs"}, arguments["enable_sleep_mode"]
            )
        mode = VllmOption.logprobs_mode(training) if samples else "raw_logprobs"
        own = {"logprobs_mode": mode, "enable_prefix_caching": True, "skip_tokenizer_init": True}
        return VllmEngine(policy, arguments | own, options.sleep)

    def close(self) -> None:
        if engine := vars(self).pop("engine", None):
            engine.close()

    def _options_for_evaluation(self) -> VllmOption:
        policy = self.policy
        if policy.device.type != "cuda":
            return VllmOption(eager=True)
        weights = sum(weight.numel() for weight in policy.model.parameters()) * policy.precision.itemsize
        return VllmOption(memory_fraction=evaluation_fraction(weights, torch.cuda.mem_get_info(policy.device)[1]))


def evaluation_fraction(weight_bytes: float, device_bytes: float) -> float:
    """The share of a GPU for an engine that only evaluates: the usual one, or the weights and room for a cache."""
    return min(_LARGEST_SHARE, max(VllmOption.memory_fraction, weight_bytes / device_bytes + _CACHE_SHARE))


_shared: list[SharedEngine] = []  # one at the most


def share_engine(config: RunConfig, policy: Policy) -> SharedEngine:
    """Call it before the policy's trainer is built. The engine then outlives that trainer, for the last evaluation."""
    if not (_shared and _shared[0].policy is policy and _shared[0].config == config):
        release_engine()
        _shared.append(SharedEngine(config, policy))
    return _shared[0]


def shared_engine(policy: Policy) -> VllmEngine | None:
    """The engine that this policy is to sample with, if it has one. Otherwise the process is left without any."""
    if _shared and _shared[0].policy is policy and _shared[0].config.vllm:
        return _shared[0].engine
    release_engine()
    return None


def release_engine() -> None:
    while _shared:
        _shared.pop().close()
