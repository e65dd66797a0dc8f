"""Reward contrast: the chance that a group's rewards differ, without which it gives no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt
from statistics import NormalDist

from ablation.records import Group

_Z = NormalDist().inv_cdf(0.975)


def all_fail_chance(pass_rate: float, group_size: int) -> float:
    return (1 - pass_rate) ** group_size


def no_contrast_chance(pass_rate: float, group_size: int) -> float:
    """If every completion passes independently with the same chance."""
    return all_fail_chance(pass_rate, group_size) + pass_rate**group_size


def wilson_interval(count: float, total: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    half_width = _Z * sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((count + _Z**2 / 2 + sign * half_width) / (total + _Z**2) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


@dataclass(frozen=True)
class PassRateSpread:
    """Per-problem pass rates as a beta distribution."""

    mean: float
    correlation: float  # of two completions of one problem: 0 if all problems are alike, 1 if each is certain

    @classmethod
    def fit(cls, passes: Sequence[int], samples: int) -> "PassRateSpread":
        """By moments, from each problem's passes in `samples` tries. Sampling noise is not counted as spread."""
        mean = sum(passes) / (len(passes) * samples)
        if mean in (0, 1) or len(passes) < 2:
            return cls(mean, 0.0)
        observed = sum((count / samples - mean) ** 2 for count in passes) / (len(passes) - 1)
        noise = sum(count * (samples - count) for count in passes) / (len(passes) * samples**2 * (samples - 1))
        return cls(mean, min(1.0, max(0.0, (observed - noise) / (mean * (1 - mean)))))

    def contrast(self, group_size: int) -> float:
        return max(0.0, 1 - self._all(self.mean, group_size) - self._all(1 - self.mean, group_size))

    def _all(self, chance: float, group_size: int) -> float:
        """The chance of one result `group_size` times running: each makes the next likelier."""
        rho = self.correlation
        return chance * prod((chance * (1 - rho) + i * rho) / (1 - rho + i * rho) for i in range(1, group_size))


@dataclass(frozen=True)
class SizeResult:
    """Whole training steps at one group size."""

    group_size: int
    groups: Sequence[Group]
    seconds: dict[str, float]  # rollout, verify, head, backbone, optimizer

    @property
    def useful(self) -> int:
        return sum(group.has_contrast for group in self.groups)

    @property
    def contrast(self) -> float:
        return self.useful / len(self.groups)

    @property
    def useful_per_second(self) -> float:
        return self.useful / sum(self.seconds.values())

    def share_of_step(self, part: str) -> float:
        return self.seconds[part] / sum(self.seconds.values())

    def share_of_completions(self, outcome: str) -> float:
        return sum(group.outcomes.count(outcome) for group in self.groups) / (len(self.groups) * self.group_size)


def pooled_spread(results: Sequence[SizeResult]) -> PassRateSpread:
    """Every size must have sampled the same problems in the same order."""
    by_problem = zip(*(result.groups for result in results), strict=True)
    passes = [sum(group.outcomes.count("right") for group in groups) for groups in by_problem]
    return PassRateSpread.fit(passes, sum(result.group_size for result in results))


_FOR_SLOW_PART = {
    "rollout": "compare rollout engines (rollout=forked,vllm), or lower decoding.max_tokens",
    "verify": "speed up the verifier, or lower verifier.seconds",
    "head": "compare kernels (kernel=fused,triton on a GPU)",
    "backbone": "keep update=packed and shorten the prompts; a faster kernel would change little",
    "optimizer": "raise sampling.prompts_per_step, or train an adapter (model.lora.rank=16)",
}


def advise(current: SizeResult, results: Sequence[SizeResult]) -> str:
    """What to try first. Rules of thumb, in order: a signal at all, then more of it, then speed."""
    spread = pooled_spread(results)
    if (truncated := current.share_of_completions("truncated")) > 0.5:
        return (
            f"raise decoding.max_tokens, or show short answers with task.shots=2: "
            f"{truncated:.0%} of completions are cut off."
        )
    if (unanswered := current.share_of_completions("no_answer")) > 0.5:
        return f"show the format (task.shots=2 or task.template): {unanswered:.0%} of completions give no answer."
    if not any(result.useful for result in results):
        change = "harder problems" if spread.mean > 0.5 else "easier problems, worked examples or a stronger model"
        return f"{change}: no group had contrast, so no step would learn anything."
    best = max(results, key=lambda result: result.useful_per_second)
    fewest_per_second = (
        wilson_interval(best.useful, len(best.groups))[0] * len(best.groups) / sum(best.seconds.values())
    )
    if fewest_per_second > current.useful_per_second:
        return f"sampling.group_size={best.group_size}: it gave the most useful groups per second in this sample."
    if current.contrast < 0.5:
        return (
            f"sampling=curriculum or sampling=refill beside uniform: {1 - current.contrast:.0%} of groups are "
            "sampled and then give no gradient."
        )
    slowest = max(current.seconds, key=lambda part: current.seconds[part])
    return f"{_FOR_SLOW_PART[slowest]}. Most groups have contrast, and the largest part of a step is {slowest}."
