"""The gate's tolerances."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GateConfig:
    pass
