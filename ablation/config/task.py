"""Settings of the task and its verifier."""

from dataclasses import dataclass

from ablation.config.component import Component
from ablation.errors import require

PLACEHOLDER = "{problem}"


@dataclass(frozen=True, kw_only=True)
class WorkedExample:
    problem: str
    completion: str


@dataclass(frozen=True, kw_only=True)
class TaskConfig(Component):
    template: str = PLACEHOLDER
    chat: bool | None = None  # null uses the model's chat template if it has one
    system: str = ""
    examples: tuple[WorkedExample, ...] = ()
    shots: int = 0  # training problems that become worked examples instead
    split_seed: int = 0  # never the run's seed: every run of a study must see the same splits
    dev_size: int | None = None  # of a split that the task does not bring itself; null chooses by the task's size
    held_out_size: int | None = None
    skip_invalid: bool = False  # leave out unusable rows with a warning, instead of refusing the task
    drop_overlap: bool = False  # likewise for problems that a later split also has

    def __post_init__(self) -> None:
        require(
            PLACEHOLDER in self.template,
            f"task.template must hold {PLACEHOLDER}, where each problem goes; it is {self.template!r}.",
        )
        for key, minimum in ("shots", 0), ("dev_size", 1), ("held_out_size", 2):
            value = getattr(self, key)
            require(value is None or value >= minimum, f"task.{key} must be at least {minimum}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class VerifierConfig(Component):
    random_reward: float | None = None  # a control: training rewards are 1 with this chance, whatever the completion

    def __post_init__(self) -> None:
        require(
            self.random_reward is None or 0 <= self.random_reward <= 1,
            f"verifier.random_reward is a chance from 0 to 1, not {self.random_reward}.",
        )
