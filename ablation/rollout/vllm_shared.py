"""Under `eval.engine=vllm`, the one engine that a run samples and is evaluated with. A GPU has room for no second."""

from dataclasses import replace
from functools import cached_property

import torch

from ablation.config import RunConfig
from ablation.model.policy import Policy
from ablation.rollout.vllm_engine import VllmEngine, engine_arguments
from ablation.rollout.vllm_limits import TRL_TRAINER, VLLM_ROLLOUT, VllmOptions, evaluation_fraction, logprobs_mode


class SharedEngine:
    """It starts when it is first used, so whichever of training and evaluation needs it first pays for that."""

    def __init__(self, config: RunConfig, policy: Policy) -> None:
        self.config, self.policy = config, policy

    @cached_property
    def engine(self) -> VllmEngine:
        config, policy = self.config, self.policy
        training, samples = config.for_training().decoding, config.rollout.target == VLLM_ROLLOUT
        options = VllmOptions.read(config.rollout.options) if samples else self._options_for_evaluation()
        longest = max(config.decoding.max_tokens, training.max_tokens if samples else 0)
        arguments = engine_arguments(policy, replace(training, max_tokens=longest), config.seed, options)
        if samples and config.trainer.target == TRL_TRAINER:  # TRL wakes it only if it can really sleep
            return VllmEngine(
                policy, arguments | {"logprobs_mode": "processed_logprobs"}, arguments["enable_sleep_mode"]
            )
        mode = logprobs_mode(training) if samples else "raw_logprobs"
        own = {"logprobs_mode": mode, "enable_prefix_caching": True, "skip_tokenizer_init": True}
        return VllmEngine(policy, arguments | own, options.sleep)

    def close(self) -> None:
        if engine := vars(self).pop("engine", None):
            engine.close()

    def _options_for_evaluation(self) -> VllmOptions:
        policy = self.policy
        if policy.device.type != "cuda":
            return VllmOptions(eager=True)
        weights = sum(weight.numel() for weight in policy.model.parameters()) * policy.precision.itemsize
        return VllmOptions(memory_fraction=evaluation_fraction(weights, torch.cuda.mem_get_info(policy.device)[1]))


_shared: list[SharedEngine] = []  # one at the most


def share_engine(config: RunConfig, policy: Policy) -> SharedEngine:
    """Call it before the policy's trainer is built. The engine then outlives that trainer, for the last evaluation."""
    if not (_shared and _shared[0].policy is policy and _shared[0].config == config):
        release_engine()
        _shared.append(SharedEngine(config, policy))
    return _shared[0]


def shared_engine(policy: Policy) -> VllmEngine | None:
    """The engine that this policy is to sample with, if it has one. Otherwise the process is left without any."""
    if _shared and _shared[0].policy is policy and _shared[0].config.rollout.target == VLLM_ROLLOUT:
        return _shared[0].engine
    release_engine()
    return None


def release_engine() -> None:
    while _shared:
        _shared.pop().close()
