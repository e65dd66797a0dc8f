"""The vocabulary that the layers share: problems, groups, steps and evaluations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from math import comb, inf
from statistics import fmean, median, pvariance
from typing import Any, Literal, NamedTuple, Protocol

Tokens = tuple[int, ...]
Split = Literal["held_out", "dev"]  # those that are evaluated

CURVE_MARKS = (0.25, 0.5, 0.75)  # shares of a run; its end is the curve's fourth point

PASS_SCORE = 1.0  # a verifier that returns numbers calls an answer right from here up

# The files that training keeps in a run's folder.
STEPS = "steps.jsonl"
SAMPLES = "samples.jsonl"
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class ChatOptions:
    """What the model's chat template is given beside the messages."""

    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    date: str = "2026-01-01"  # stands in for today, so that prompts are the same on every day


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str | tuple[Message, ...]  # raw text, or chat messages; the model continues a last turn of its own
    answer: str
    difficulty: str = ""  # a label that similar problems share
    source: str = ""  # where it came from, for messages: "train.csv, row 12"
    family: str = ""  # the id of the first of its variants in its split, unless that is this one
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # the rest of its row, as it was read
    also_accepted: tuple[str, ...] = ()  # references that are as right as `answer`
    chat: ChatOptions = ChatOptions()


def prompt_text(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else "\n".join(m.content for m in problem.prompt)


@dataclass(frozen=True)
class Completion:
    tokens: Tokens  # the stop token included
    truncated: bool  # it reached `decoding.max_tokens` without a stop token
    logprobs: tuple[float, ...] = ()  # the engine's: tempered, over the whole vocabulary
    entropies: tuple[float, ...] = ()  # of that distribution at each token, if the engine sees it whole


@dataclass(frozen=True)
class Group:
    """The scored completions of one problem."""

    problem: Problem
    prompt: Tokens
    completions: tuple[Completion, ...]
    rewards: tuple[float, ...]
    outcomes: tuple[str, ...] = ()  # the verifier's outcome for each completion, or "truncated"
    texts: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()  # the verifier's numbers; coin flips under `verifier.random_reward`
    # The reward's terms before their weights, with None where one did not apply; and what their functions logged.
    terms: dict[str, tuple[float | None, ...]] = field(default_factory=dict, compare=False)
    logged: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def has_contrast(self) -> bool:
        return len(set(self.rewards)) > 1

    @property
    def passes(self) -> int:
        """The completions that the verifier calls right, whatever they earned."""
        if self.outcomes:
            return self.outcomes.count("right")
        return sum(reward >= PASS_SCORE for reward in self.rewards)


class DeviceUse(NamedTuple):
    """What a process got of its device over some stretch of a run."""

    watched_seconds: float
    cpu_seconds: float  # of all its threads
    lost_seconds: float  # paused, or waiting for a processor
    probe_gflops: float | None  # of a short matrix product, if one was due
    other_gpu_processes: int | None


@dataclass(frozen=True)
class ItemOutcome:
    """How a model did on one evaluation problem."""

    id: str
    difficulty: str
    sampled: tuple[bool, ...]
    greedy: bool
    family: str = ""  # as in `Problem`
    lengths: tuple[int, ...] = ()  # of the sampled completions, in tokens
    greedy_length: int | None = None

    def answers(self, metric: str) -> list[tuple[bool, int]]:
        """Whether each of the metric's completions is right, and its length. Empty if no lengths were kept."""
        if metric == "greedy" or not self.sampled:
            return [] if self.greedy_length is None else [(self.greedy, self.greedy_length)]
        return list(zip(self.sampled, self.lengths, strict=False))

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
    outcomes: dict[str, int]  # of the sampled completions, or of the greedy ones if there are none
    examples: tuple[Example, ...]  # greedy completions of the first few problems
    seconds: float
    graded_scores: tuple[float, ...] = ()  # as in `StepRecord`
    suites: dict[str, "Evaluation"] = field(default_factory=dict)  # by name; `seconds` covers them too

    @property
    def metrics(self) -> tuple[str, ...]:
        """Those that it can give a success for."""
        return ("sampled", "greedy") if self.has_samples else ("greedy",)

    @property
    def has_samples(self) -> bool:
        return all(item.sampled for item in self.items)

    def scores(self, metric: str = "sampled") -> list[float]:
        """Each item's success: "greedy", or else sampled, which is also a curve's value at any one point.

        Without samples it is greedy whatever the metric.
        """
        return [fmean(item.sampled if metric != "greedy" and item.sampled else [item.greedy]) for item in self.items]

    def length(self, metric: str, right: bool | None = None) -> float | None:
        """The mean tokens of the metric's completions: all, the right ones, or the others."""
        answers = (answer for item in self.items for answer in item.answers(metric))
        return mean_or_none([length for is_right, length in answers if right in (None, is_right)])

    def success(self, metric: str = "sampled") -> float:
        return fmean(self.problem_scores(metric))

    def problem_scores(self, metric: str = "sampled") -> list[float]:
        return self.by_problem(self.scores(metric))

    def by_problem(self, scores: Sequence[float]) -> list[float]:
        """The items' scores with the variants of each problem averaged, so that it counts once."""
        families: dict[str, list[float]] = {}
        for item, score in zip(self.items, scores, strict=True):
            families.setdefault(item.family or item.id, []).append(score)
        return list(map(fmean, families.values()))


def mean_or_none(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class Clock(Protocol):
    """What the training loop knows of its budget."""

    def spent(self) -> float:
        """Device-seconds of the run's allowance used so far, start-up and earlier attempts included."""

    def wall_seconds_left(self) -> float:
        """Wall time until the allowance is used up."""

    def stop_requested(self) -> bool:
        """Whether a signal has asked for a checkpoint and an exit."""


@dataclass(frozen=True)
class StepFacts:
    """What a step's metrics are computed from."""

    groups: Sequence[Group]  # every group sampled, discarded ones too
    seconds: float

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def useful_groups(self) -> int:
        return sum(group.has_contrast for group in self.groups)

    def length(self, right: bool) -> float | None:
        """The mean tokens of the completions that the verifier calls right, or of all others."""
        judged = (pair for group in self.groups for pair in zip(group.outcomes, group.completions, strict=False))
        return mean_or_none(len(row.tokens) for outcome, row in judged if (outcome == "right") == right)


class Signal(NamedTuple):
    """A column of the report's "Signals in training", which holds each arm's mean over its steps."""

    title: str
    format: str = ".3f"
    place: float = inf  # among the columns


class Plot(NamedTuple):
    """A figure of a metric over each stage's training. It is left out if there is only 0 to draw."""

    name: str  # of its file
    axis: str
    caption: str
    dashed: str | None = None  # another column of the steps, drawn with it
    place: float = inf  # among the figures
    always: bool = False


@dataclass(frozen=True)
class StepMetric:
    compute: Callable[[StepFacts], float | None] | None = None  # None if it is measured where the work is done
    tallied: bool = False  # the trainer gives it by this name in `Learned.metrics`, as `UpdateLog` does
    over_run: Callable[[list[Any]], float] | None = None  # gives the field of this name in `RunResult`
    signal: Signal | None = None
    plot: Plot | None = None


def _metric(
    compute: Callable[[StepFacts], float | None] | None = None,
    *,
    default: Any = MISSING,
    tallied: bool = False,
    over_run: Callable[[list[Any]], float] | None = None,
    signal: Signal | None = None,
    plot: Plot | None = None,
) -> Any:
    return field(default=default, metadata={"metric": StepMetric(compute, tallied, over_run, signal, plot)})


@dataclass(frozen=True)
class StepRecord:
    """A line of `steps.jsonl`, and the table of metrics: the frames, the trackers and the report follow from it.

    A new metric is a row after the others, with `default=None` for the steps that were stored without it.
    """

    step: int
    device_seconds: float = _metric()  # of the run's allowance, at the end of the step
    step_seconds: float = _metric(lambda step: step.seconds)
    rollout_seconds: float = _metric(over_run=sum)
    verify_seconds: float = _metric(over_run=sum)
    update_seconds: float = _metric(over_run=sum)
    reward: float = _metric(lambda step: fmean(reward for group in step.groups for reward in group.rewards))
    reward_variance: float = _metric(lambda step: fmean(pvariance(group.rewards) for group in step.groups))
    contrast_rate: float = _metric(
        lambda step: 1 - fmean(not group.has_contrast for group in step.groups),
        over_run=fmean,
        plot=Plot(
            "contrast",
            "Share of groups with contrast",
            "Reward contrast as measured (solid), and as predicted if every problem had the step's mean pass rate "
            "(dashed). Problems of unequal difficulty give less than predicted.",
            dashed="predicted_contrast_rate",
            place=1,
            always=True,
        ),
    )
    all_fail_rate: float = _metric(lambda step: fmean(group.passes == 0 for group in step.groups), over_run=fmean)
    all_pass_rate: float = _metric(
        lambda step: fmean(group.passes == len(group.rewards) for group in step.groups), over_run=fmean
    )
    groups: int = _metric(lambda step: len(step.groups))
    useful_groups_per_second: float = _metric(lambda step: step.useful_groups / step.seconds)
    completion_length: float = _metric(lambda step: fmean(len(row.tokens) for row in step.completions), over_run=fmean)
    truncation_rate: float = _metric(lambda step: fmean(row.truncated for row in step.completions), over_run=fmean)
    grad_norm: float = _metric()
    loss: float = _metric()
    outcomes: dict[str, int] = field(default_factory=dict)
    # Of the policy that sampled, over all the tokens that it drew.
    entropy: float | None = _metric(
        default=None,
        signal=Signal("Entropy", place=2),
        plot=Plot("entropy", "Entropy, nats", "The policy's mean entropy for a token.", place=3),
    )
    logprob_gap: float | None = _metric(default=None)  # mean |engine - trainer| over the tokens trained on
    dev_success: float | None = _metric(default=None)  # on the steps that evaluate on the dev split
    graded_scores: tuple[float, ...] = ()  # a few of the verifier's numbers that were neither 0 nor 1
    # These five are the `DeviceUse` since the step before, or since the launch.
    watched_seconds: float | None = _metric(default=None)
    cpu_seconds: float | None = _metric(default=None)
    lost_seconds: float | None = _metric(default=None)
    probe_gflops: float | None = _metric(default=None, over_run=median)
    other_gpu_processes: int | None = _metric(default=None, over_run=max)
    # By the verifier, whatever the reward.
    pass_rate: float | None = _metric(
        lambda step: sum(group.passes for group in step.groups) / len(step.completions),
        default=None,
        signal=Signal("Pass rate", place=1),
    )
    right_length: float | None = _metric(
        lambda step: step.length(right=True),
        default=None,
        signal=Signal("Right, tokens", ".1f", place=5),
        plot=Plot(
            "length", "Tokens", "The length of right (solid) and of wrong (dashed) answers.", "wrong_length", place=2
        ),
    )
    wrong_length: float | None = _metric(
        lambda step: step.length(right=False), default=None, signal=Signal("Wrong, tokens", ".1f", place=6)
    )
    kl: float | None = _metric(
        tallied=True,
        default=None,
        signal=Signal("KL from the base model", ".2g", place=3),
        plot=Plot("kl", "KL from the base model", "Only arms with objective.beta above 0 measure this.", place=4),
    )
    update_kl: float | None = _metric(
        tallied=True,
        default=None,
        plot=Plot(
            "update-kl", "KL within a rollout", "Between the weights that sampled and those of later steps.", place=5
        ),
    )
    # Of the tokens of all the rollout's optimizer steps.
    clip_fraction: float | None = _metric(
        tallied=True,
        default=None,
        signal=Signal("Clipped", ".1%", place=4),
        plot=Plot("clipped", "Share of tokens clipped", "Only updates that are off policy can clip.", place=6),
    )
    learning_rate: float | None = _metric(default=None)  # their mean
    checkpoint_seconds: float = _metric(default=0.0, over_run=sum)  # of a checkpoint just before the step
    reward_terms: dict[str, float] = field(default_factory=dict)  # each term's mean, before its weight
    constant_terms: dict[str, float | None] = field(default_factory=dict)  # those with one value for every completion
    metrics: dict[str, float] = field(default_factory=dict)  # from an objective or a reward of the user's own

    @property
    def own_metrics(self) -> dict[str, float]:
        """Those that have no row, since the run's objective and reward name them."""
        return self.metrics | {f"reward_terms/{name}": mean for name, mean in self.reward_terms.items()}


METRICS: dict[str, StepMetric] = {row.name: row.metadata["metric"] for row in fields(StepRecord) if row.metadata}
