"""What the rest of a config says about how rows are read."""

from dataclasses import dataclass, field

from ablation.config import TaskConfig


@dataclass(frozen=True)
class Reading:
    task: TaskConfig = field(default_factory=lambda: TaskConfig(target=""))
    verifier_columns: frozenset[str] = frozenset()  # that it takes by name
    is_own_verifier: bool = False  # which is handed each reference as the data gives it
    compares_values: bool = True  # and so has no use for a reference such as ["4", "-4"]
