"""The ways a command or a run can end early."""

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
