"""The ways a command or a run can end early."""

import math
from collections.abc import Iterable
from difflib import get_close_matches

OUT_OF_MEMORY = "Out of memory"  # begins the cause of a job that ended so


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a stack trace."""


class Diverged(ArithmeticError):
    """The loss, the gradient or the logits stopped being finite. The run scores 0 and stays in the comparison."""


class Interrupted(Exception):
    """The run was asked to stop, and has saved a checkpoint to resume from."""


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's allocators say so only in words, and libraries wrap their errors."""
    line = next(iter(str(error).strip().splitlines()), "")
    return isinstance(error, MemoryError) or "out of memory" in line or "can't allocate memory" in line


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`."""
    options = sorted(choices)
    close = get_close_matches(word, options, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(options)}."


def at_least(minimum: float, **values: float | None) -> None:
    """Each is named as its key, with __ for a dot. None passes."""
    for key, value in values.items():
        name = key.replace("__", ".")
        require(value is None or minimum <= value < math.inf, f"{name} must be at least {minimum}, not {value}.")


def positive(**values: float | None) -> None:
    for key, value in values.items():
        require(value is None or 0 < value < math.inf, f"{key.replace('__', '.')} must be above 0, not {value}.")
