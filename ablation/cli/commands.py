"""What the subcommands are called, and how any of them reports a failure."""

import sys

from ablation.text import printable

COMMANDS = (
    "plan",
    "doctor",
    "check",
    "bench",
    "contrast",
    "status",
    "resume",
    "extend",
    "cancel",
    "drop",
    "report",
    "eval",
    "import-trl",
    "import-runs",
)


def complain(message: str, status: int) -> int:
    print("ablate:", printable(message, keep="\n"), file=sys.stderr)
    return status
