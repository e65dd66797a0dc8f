"""What `rollout=vllm` accepts. Planning reads it without torch."""

import math
from dataclasses import dataclass
from typing import Any

from ablation.config import DecodingConfig
from ablation.errors import require
from ablation.schema import from_plain

MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this


@dataclass(frozen=True, kw_only=True)
class VllmOptions:
    """The keys of `conf/rollout/vllm.yaml`."""

    memory_fraction: float = 0.3
    sleep: bool = True
    eager: bool = False
    gap_factor: float | None = 10.0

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
        decoding.top_k == 0 and decoding.top_p == 1,
        "vLLM reports log-probs either before the temperature or after top-k and top-p, so with both it cannot be "
        "checked against the trainer. Set decoding.temperature=1, or decoding.top_k=0 decoding.top_p=1, "
        "or use rollout=forked.",
    )
    return "processed_logprobs"
