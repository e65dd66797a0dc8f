"""What a verifier says about one completion."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"  # a failure of format: nothing final, an empty or unclosed box, or a hedge
    TIMEOUT = "timeout"
    ERROR = "error"  # the fault of the verifier or of the reference, not of the model


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""

    @property
    def correct(self) -> bool:
        return self.outcome == Outcome.RIGHT

    def __bool__(self) -> bool:
        return self.correct

    @classmethod
    def of(cls, correct: bool) -> "Verdict":
        return cls(Outcome.RIGHT if correct else Outcome.WRONG)
