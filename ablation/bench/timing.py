"""What the stage-1 timing found. Reading it needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ArmTiming:
    """One entry a repeat. In each repeat every arm had the same prompts and the same batch."""

    rollout_seconds: tuple[float, ...] = ()
    update_seconds: tuple[float, ...] = ()
    error: str | None = None  # the traceback of an arm that raised; it then has no times

    @property
    def step_seconds(self) -> list[float]:
        return list(map(sum, zip(self.rollout_seconds, self.update_seconds, strict=True)))


@dataclass(frozen=True)
class HeadTiming:
    """An arm's head by itself, forward and backward, beside the same head with another arm's kernel."""

    rival: str  # that arm
    seconds: tuple[float, ...] = ()  # one entry a repeat
    rival_seconds: tuple[float, ...] = ()
    batches: tuple[int, ...] = ()  # which repeat of the arm's own timing each took its batch from
    error: str | None = None  # why there are no times
