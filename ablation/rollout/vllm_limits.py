"""What `rollout=vllm` and `eval.engine=vllm` accept. Planning reads it without torch."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from ablation.config import DecodingConfig, RunConfig
from ablation.errors import require
from ablation.storage.schema import from_plain

MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this
GAP_FACTOR = 10.0
VLLM_ROLLOUT = "ablation.rollout.vllm.VllmRollout"
TRL_TRAINER = "ablation.training.trl_arm.trainer.TrlTrainer"
INSTALL_VLLM = "Run `pip install 'grpo-ablation[vllm]'` (in a checkout: `pip install -c constraints.txt -e '.[vllm]'`)"

_CACHE_SHARE, _LARGEST_SHARE = 0.1, 0.9  # of a GPU


@dataclass(frozen=True, kw_only=True)
class VllmOptions:
    """The keys of `conf/rollout/vllm.yaml`."""

    memory_fraction: float = 0.3
    sleep: bool = True
    eager: bool = False
    gap_factor: float | None = GAP_FACTOR

    def __post_init__(self) -> None:
        share, factor = self.memory_fraction, self.gap_factor
        require(0 < share < 1, f"rollout.memory_fraction must be between 0 and 1, not {share}.")
        require(factor is None or 0 < factor < math.inf, f"rollout.gap_factor must be above 0, not {factor}.")

    @classmethod
    def read(cls, options: dict[str, Any]) -> "VllmOptions":
        return from_plain(cls, options, "rollout")


def logprobs_mode(decoding: DecodingConfig) -> str:
    """The mode in which vLLM reports what the trainer scores: tempered log-probs over the whole vocabulary."""
    require(
        decoding.temperature >= MIN_TEMPERATURE,
        f"vLLM does not sample below a temperature of {MIN_TEMPERATURE}. Raise the training temperature.",
    )
    if decoding.temperature == 1:
        return "raw_logprobs"
    require(
        decoding.is_unrestricted,
        "vLLM reports log-probs either before the temperature or after top-k and top-p, so with both it cannot be "
        "checked against the trainer. Set decoding.temperature=1, or decoding.top_k=0 decoding.top_p=1, "
        "or use rollout=forked.",
    )
    return "processed_logprobs"


def check_evaluation(config: RunConfig) -> None:
    """Raises UsageError if `eval.engine` cannot evaluate as `config` asks."""
    if config.eval.engine != "vllm":
        return
    require(
        not config.eval.samples or (config.eval.temperature or config.decoding.temperature) >= MIN_TEMPERATURE,
        f"eval.engine=vllm does not sample below a temperature of {MIN_TEMPERATURE}. Raise eval.temperature, or use "
        "eval.samples=0 for greedy answers.",
    )
    require(
        find_spec("vllm"),
        f"eval.engine=vllm needs vLLM, which is not installed. {INSTALL_VLLM}, or use eval.engine=builtin.",
    )


def evaluation_fraction(weight_bytes: float, device_bytes: float) -> float:
    """The share of a GPU for an engine that only evaluates: the usual one, or the weights and room for a cache."""
    return min(_LARGEST_SHARE, max(VllmOptions.memory_fraction, weight_bytes / device_bytes + _CACHE_SHARE))
