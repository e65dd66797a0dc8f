"""What the gate found. Reading it needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    case: str
    tensor: str
    precision: str
    error: float | None  # None if it was not finite, or could not be measured
    bound: float
    passed: bool
    detail: str = ""
    replay: str | None = None  # the saved batch of a failed check


@dataclass(frozen=True)
class GateResult:
    """The checks of one stage-1 option, such as `kernel=fused`."""

    group: str
    option: str
    checks: tuple[Check, ...]
    interpreted: bool = False  # it ran in Triton's interpreter, so its times are not speed

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)
