"""A study is a list of waves: arms x seeds, each with a purpose. Waves are appended, and never rewritten."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, count, groupby, islice
from typing import Any, Literal

from ablation.config import STAGE_GROUPS, RunConfig
from ablation.records import Split

MAX_RUNS = 10_000
SHORT_RUNS = 6  # that make a whole one; tuning screens its candidates with them
FINALISTS = 2  # the candidates that then take whole runs
DUEL_SEEDS = 2  # the most that they take them on
DUEL_RUNS = FINALISTS * DUEL_SEEDS

_FIRST_TUNING_SEED = 1_000_000  # far from the seeds that later looks count on to


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One setting of the tuned keys."""

    overrides: tuple[str, ...]
    values: dict[str, Any]  # by key
    config: RunConfig
    is_beyond: bool = False  # tuning added it, past an edge of the grid


@dataclass(frozen=True, kw_only=True)
class Arm:
    stage: int
    name: str
    overrides: tuple[str, ...]  # what the arm adds to the command line
    config: RunConfig  # in stage 2 it has the stage-1 baseline's options, which the winner's replace
    gates: tuple[str, ...] = ()  # the options that must pass the gate, such as "kernel=fused"
    interpreted: bool = False  # expected to run in Triton's interpreter: gated, and neither timed nor trained
    candidates: tuple[Candidate, ...] = ()  # if it has any, its looks wait until tuning has chosen one
    added: int = 0  # the number of the addition that brought it; 0 if it was planned
    no_effect: str | None = None  # why it must train as its baseline does, if planning could tell
    against: str | None = None  # the earlier arm that is its baseline, if that is not its stage's first

    @property
    def key(self) -> str:
        return f"{self.stage}/{self.name}"

    @property
    def grid(self) -> list[Candidate]:
        """The candidates that were planned."""
        return [candidate for candidate in self.candidates if not candidate.is_beyond]

    @property
    def planned_configs(self) -> list[RunConfig]:
        return [candidate.config for candidate in self.grid] or [self.config]

    @property
    def configs(self) -> list[RunConfig]:
        """All that it may train with."""
        return [candidate.config for candidate in self.candidates] or [self.config]


@dataclass(frozen=True, kw_only=True)
class TuningRun:
    """One run of tuning."""

    arm: str
    candidate: int
    seed: int
    is_short: bool = False


@dataclass(frozen=True, kw_only=True)
class Wave:
    """A run that an earlier wave holds is not made again: a look names all the seeds that it is judged on."""

    purpose: Literal["single", "tuning", "look"]
    stage: int
    arms: tuple[str, ...]  # in a look, the first is a baseline
    seeds: tuple[int, ...]
    split: Split = "held_out"
    look: int = 1
    confidence: float = 0.95  # of each of a look's intervals
    after_results: bool = False  # it was decided on after results were seen
    prices: dict[str, float] = field(default_factory=dict)  # by arm, if a run is expected to need less than it may use
    supporting: tuple[str, ...] = ()  # arms after the first that run only as the baselines of others
    rule_changed: bool = False  # it starts over on new seeds, since another scoring rule scored the runs before it
    trials: tuple[TuningRun, ...] = ()  # the runs of a round of tuning, in which each arm may try other candidates

    @property
    def judged(self) -> tuple[str, ...]:
        """The arms that a look gives a verdict on."""
        return tuple(name for name in self.arms[1:] if name not in self.supporting)


@dataclass(frozen=True, kw_only=True)
class TunedChoice:
    """What tuning chose for an arm."""

    candidate: int
    lost_runs: int = 0  # tuning runs that had failed, and so played no part
    capped: bool = False  # its cap ended the tuning before a candidate had held its lead


@dataclass(frozen=True, kw_only=True)
class Addition:
    """What a decision, or `ablate extend`, appends to a plan."""

    waves: tuple[Wave, ...] = ()
    arms: tuple[Arm, ...] = ()
    arm_hashes: dict[str, str] = field(default_factory=dict)  # by `Arm.key`
    choices: dict[str, TunedChoice] = field(default_factory=dict)  # by `Arm.key`
    candidates: dict[str, tuple[Candidate, ...]] = field(default_factory=dict)  # further ones, by `Arm.key`
    dropped: tuple[str, ...] = ()  # by `Arm.key`
    hours: float = 0.0
    command: str | None = None  # None if the study decided on it by itself

    def widened(self, arm: Arm) -> Arm:
        further = self.candidates.get(arm.key)
        return replace(arm, candidates=arm.candidates + further) if further else arm


def implementations(arms: Sequence[Arm]) -> list[Arm]:
    """Those that choose a kernel, an update, an engine and a trainer: the arms of stage 1, or a single run's."""
    return [arm for arm in arms if arm.stage == arms[0].stage]


def trainable(arms: Iterable[Arm]) -> list[Arm]:
    """Without those that planning expects to be gated only. `Study.exclusion` knows what the gate then found."""
    return [arm for arm in arms if not arm.interpreted]


def baseline_of(arm: Arm, arms: Sequence[Arm]) -> Arm:
    """The one of `arms` that `arm` is compared with. A rung of a ladder that is only gated is stepped over."""
    own = [other for other in arms if other.stage == arm.stage]
    named = next((other for other in own if other.name == arm.against), own[0])
    return baseline_of(named, own) if named.interpreted and named is not own[0] else named


def confidence_level(comparisons: float, looks: int = 1) -> float:
    """What each interval needs, for all of a stage's to hold together at 95% whichever looks are taken."""
    return 1 - 0.05 / (comparisons * looks)


def added_level(arms: Sequence[Arm], studies: int, looks: int) -> float:
    """For the newest of a stage's `arms`. However many are added, all their intervals hold together at 95%.

    If the first question had m comparisons, those from k on may err m / k as often as it, and share that out.
    """
    sizes = list(accumulate(len(list(batch)) for _, batch in groupby(trainable(arms[1:]), lambda arm: arm.added)))
    return confidence_level(sizes[-1] * (sizes[-2] / sizes[0] if sizes[1:] else 1) * studies, looks)


def family_size(arms: Sequence[Arm]) -> int:
    """The comparisons among a stage's arms. One that drops out later still counts, and so narrows no interval."""
    return max(1, len(trainable(arms[1:])))


def planned_waves(arms: Sequence[Arm], seeds: tuple[int, ...], studies: int = 1) -> tuple[Wave, ...]:
    """Tuning, then the first look at each stage. Stage 1 with one arm is the gate alone.

    The intervals hold together with those of the other `studies` of a sweep over a frozen key.
    """
    settings = arms[0].config.study
    waves = screening_waves(arms, seeds)
    for stage in STAGE_GROUPS:
        own = [arm for arm in arms if arm.stage == stage]
        if len(own) > (stage == 1):
            names = tuple(arm.name for arm in own)
            confidence = confidence_level(family_size(own) * studies, settings.looks)
            waves.append(Wave(purpose="look", stage=stage, arms=names, seeds=seeds, confidence=confidence))
    return tuple(waves)


def single_wave(arm: Arm, seed: int, split: Split = "held_out") -> Wave:
    return Wave(purpose="single", stage=arm.stage, arms=(arm.name,), seeds=(seed,), split=split)


def screening_waves(arms: Sequence[Arm], look_seeds: Sequence[int]) -> list[Wave]:
    """The first round of tuning. Stage 1 keeps the algorithm fixed, so its arms take what stage 2's baseline chose."""
    (seed,) = tuning_seeds(look_seeds, 1)
    trials = [
        TuningRun(arm=arm.name, candidate=index, seed=seed, is_short=True)
        for arm in arms
        for index in range(len(arm.candidates) if arm.stage == 2 else 0)
    ]
    return [tuning_wave(trials)] if trials else []


def tuning_wave(trials: Sequence[TuningRun]) -> Wave:
    names, seeds = (tuple(dict.fromkeys(getattr(trial, key) for trial in trials)) for key in ("arm", "seed"))
    return Wave(purpose="tuning", stage=2, arms=names, seeds=seeds, split="dev", trials=tuple(trials))


def tuning_seeds(look_seeds: Sequence[int], size: int) -> tuple[int, ...]:
    return unused_seeds(look_seeds, _FIRST_TUNING_SEED, size)


def shared_seeds(waves: Sequence[Wave], stage: int, size: int, unusable: Container[int]) -> tuple[int, ...]:
    """The seeds of earlier looks come first, since the baseline may have run on them already."""
    looked = dict.fromkeys(seed for wave in waves if wave.purpose == "look" for seed in wave.seeds)
    usable = [seed for seed in looked if seed not in unusable]
    new = (seed for seed in new_seeds(waves, stage, size + len(looked)) if seed not in looked)
    return tuple(islice(chain(usable, new), size))


def new_seeds(waves: Sequence[Wave], stage: int, size: int) -> tuple[int, ...]:
    """Seeds after those of the looks at `stage`, on which no run of that stage has trained."""
    looked = [seed for wave in waves if wave.purpose == "look" and wave.stage == stage for seed in wave.seeds]
    tuned = [seed for wave in waves if wave.purpose == "tuning" for seed in wave.seeds]
    return unused_seeds(tuned, max(looked or waves[-1].seeds) + 1, size)


def unused_seeds(used: Iterable[int], first: int, size: int) -> tuple[int, ...]:
    taken = set(used)
    return tuple(islice((seed for seed in count(first) if seed not in taken), size))
