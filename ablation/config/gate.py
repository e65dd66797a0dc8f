"""The gate's tolerances. Their values are in `conf/gate/` alone."""

import math
from dataclasses import dataclass, field
from typing import Literal

from ablation.config.options import UNLISTED
from ablation.errors import require

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class ByPrecision:
    fp32: float
    bf16: float
    fp16: float

    def __getitem__(self, precision: str) -> float:
        return getattr(self, precision)


@dataclass(frozen=True, kw_only=True)
class GateConfig:
    precisions: tuple[Precision, ...]
    reference_factor: float
    floor: ByPrecision
    bias_floor: ByPrecision
    bias_sigmas: float
    trajectory_steps: int
    model_floor: float
    logprob_floor: float
    engine_factor: float
    false_alarm: float
    capture: bool
    prompt_tokens: int
    completion_tokens: int
    samples: int
    batches: tuple[str, ...]
    groups: str | None
    run_sizes: bool = field(default=True, metadata=UNLISTED)

    def __post_init__(self) -> None:
        require(self.precisions, "gate.precisions is empty, so nothing would be checked. Name fp32, bf16 or fp16.")
        require(0 < self.false_alarm < 1, f"gate.false_alarm must be between 0 and 1, not {self.false_alarm}.")
        tolerances = {key: value for key, value in vars(self).items() if isinstance(value, float)}
        for key in ("floor", "bias_floor"):
            tolerances |= {f"{key}.{name}": value for name, value in vars(getattr(self, key)).items()}
        for key, value in tolerances.items():
            require(0 <= value < math.inf, f"gate.{key} must be finite and at least 0, not {value}.")
        for key, least in {"trajectory_steps": 2, "prompt_tokens": 4, "completion_tokens": 2, "samples": 16}.items():
            require(getattr(self, key) >= least, f"gate.{key} must be at least {least}, not {getattr(self, key)}.")
