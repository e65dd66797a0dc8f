"""The vocabulary that the layers share: problems, groups, steps and evaluations."""

from dataclasses import dataclass, field
from math import comb
from statistics import fmean
from typing import Literal, Protocol

Tokens = tuple[int, ...]
Split = Literal["held_out", "dev"]  # those that are evaluated

CURVE_MARKS = (0.25, 0.5, 0.75)  # shares of a run; its end is the curve's fourth point

# The files that training keeps in a run's folder.
STEPS = "steps.jsonl"
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | tuple[Message, ...]  # raw text, or messages for the model's chat template
    answer: str
    difficulty: str = ""  # a label that similar problems share
    source: str = ""  # where it came from, for messages: "train.csv, row 12"


@dataclass(frozen=True)
class Completion:
    tokens: Tokens  # the stop token included
    truncated: bool  # it reached `decoding.max_tokens` without a stop token
    logprobs: tuple[float, ...] = ()  # the engine's: tempered, over the whole vocabulary


@dataclass(frozen=True)
class Group:
    """The scored completions of one problem."""

    problem: Problem
    prompt: Tokens
    completions: tuple[Completion, ...]
    rewards: tuple[float, ...]
    outcomes: tuple[str, ...] = ()  # the verifier's outcome for each completion, or "truncated"

    @property
    def has_contrast(self) -> bool:
        return len(set(self.rewards)) > 1


@dataclass(frozen=True)
class StepRecord:
    """A line of `steps.jsonl`. Rates cover every group sampled in the step, discarded ones too."""

    step: int
    device_seconds: float  # of the run's allowance, at the end of the step
    step_seconds: float
    rollout_seconds: float
    verify_seconds: float
    update_seconds: float
    reward: float
    reward_variance: float  # within a group, averaged over groups
    contrast_rate: float
    all_fail_rate: float
    all_pass_rate: float
    groups: int
    useful_groups_per_second: float  # groups with contrast, over `step_seconds`
    completion_length: float
    truncation_rate: float
    grad_norm: float
    loss: float
    outcomes: dict[str, int] = field(default_factory=dict)
    entropy: float | None = None  # over the tokens trained on, if the kernel gives it
    logprob_gap: float | None = None  # mean |engine - trainer| over the tokens trained on
    dev_success: float | None = None  # on the steps that evaluate on the dev split


@dataclass(frozen=True)
class ItemOutcome:
    """How a model did on one evaluation problem."""

    id: str
    difficulty: str
    sampled: tuple[bool, ...]
    greedy: bool

    def pass_at(self, k: int) -> float:
        """The unbiased estimate of the chance that at least one of k samples is right."""
        if not 1 <= k <= len(self.sampled):
            raise ValueError(f"pass@{k} needs a k from 1 to eval.samples, which is {len(self.sampled)}.")
        return 1 - comb(self.sampled.count(False), k) / comb(len(self.sampled), k)


@dataclass(frozen=True)
class Example:
    prompt: str
    completion: str
    answer: str
    correct: bool
    truncated: bool = False


@dataclass(frozen=True)
class Evaluation:
    items: tuple[ItemOutcome, ...]
    outcomes: dict[str, int]  # of the sampled completions
    examples: tuple[Example, ...]  # greedy completions of the first few problems
    seconds: float

    def scores(self, metric: str = "sampled") -> list[float]:
        """Each item's success: "greedy", or else sampled, which is also a curve's value at any one point."""
        return [float(item.greedy) if metric == "greedy" else fmean(item.sampled) for item in self.items]

    def success(self, metric: str = "sampled") -> float:
        return fmean(self.scores(metric))


class Clock(Protocol):
    """What the training loop knows of its budget."""

    def spent(self) -> float:
        """Device-seconds of the run's allowance used so far, start-up and earlier attempts included."""

    def wall_seconds_left(self) -> float:
        """Wall time until the allowance is used up."""

    def stop_requested(self) -> bool:
        """Whether a signal has asked for a checkpoint and an exit."""
