"""What the rest of a config says about how rows are read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ablation.config import TaskConfig


@dataclass(frozen=True)
class Reading:
    task: TaskConfig = field(default_factory=lambda: TaskConfig(target=""))
    taken_columns: frozenset[str] = frozenset()  # that the verifier or a reward takes by name
    is_own_verifier: bool = False  # which is handed each reference as the data gives it
    compares_values: bool = True  # and so has no use for a reference such as ["4", "-4"]
    is_countdown: bool = False
    are_equal: Callable[[str, str], bool] = str.__eq__  # two references, to the verifier
