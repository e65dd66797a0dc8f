"""A ruling in plain words, and `ablation.verdict`, which gives one for a user's own scores."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ablation.analysis.verdicts import MIN_SEEDS, Ruling, rule
from ablation.errors import UsageError, require
from ablation.report.text import bounds, counted, difference, number, percent, signed
from ablation.stats.intervals import BOUND_CONFIDENCE, are_shares, paired_tables, rate_bound

Seeds = int | tuple[int, int]  # the pairs; or, if runs are not paired, the baseline's runs and the arm's


@dataclass(frozen=True, kw_only=True)
class Judgement(Ruling):
    mean: float  # these three are those of `difference`
    low: float
    high: float
    sentence: str


def verdict(baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95, margin: float = 0.02) -> Judgement:
    """The rule that studies use, on two seeds x items tables of success, or on one score for each seed."""
    require(margin >= 0, f"margin is a difference in success such as 0.02, not {margin}.")
    before, after = paired_tables(_as_table(baseline), _as_table(candidate))
    require(are_shares(before, after), "A score is a share from 0 to 1. Divide percentages by 100.")
    found, seeds = rule(before, after, confidence, margin), len(before)
    if not (interval := found.difference):
        raise UsageError(f"A verdict needs {MIN_SEEDS} paired seeds, and there are {seeds}.")
    means = float(before.mean()), float(after.mean())
    sentences = (
        f"The candidate's success {claim(found, seeds, means, confidence, margin)}.",
        found.reason,
        collapses(found, seeds, means, "the baseline", "the candidate"),
    )
    return Judgement(**vars(found), **vars(interval), sentence=" ".join(filter(None, sentences)))


def _as_table(scores: ArrayLike) -> ArrayLike:
    try:
        return np.asarray(scores)[:, None] if np.ndim(scores) == 1 else scores
    except ValueError:  # rows of unequal length, which `paired_tables` explains
        return scores


def claim(
    found: Ruling, seeds: Seeds, means: tuple[float, float], confidence: float, margin: float, look: str = ""
) -> str:
    """What follows "its success". `means` are the baseline's and the arm's, over all runs."""
    assert found.difference
    said = {
        "equivalent": f"was equivalent within \N{PLUS-MINUS SIGN}{margin:g}",
        "no gain": f"showed no gain as large as {margin:g}",
        None: "has no verdict",
    }.get(found.verdict and found.word, f"was {found.word}")
    total, unit = (seeds, "seed") if isinstance(seeds, int) else (sum(seeds), "unpaired run")
    if found.judged_pairs < total:
        said += (
            ": the runs that did not collapse show"
            if found.word in ("mixed", None)
            else " among the runs that did not collapse, with"
        )
        counts = f"{found.judged_pairs} of {total} {unit}s"
    else:
        said, counts = f"{said}, {number(means[1])} against {number(means[0])},", counted(total, unit)
    interval = f"{percent(confidence)} interval {bounds(found.difference)}"
    return f"{said} a difference of {signed(found.difference.mean)} ({interval}, {counts}{look})"


def collapses(found: Ruling, seeds: Seeds, means: tuple[float, float], baseline: str, arm: str) -> str:
    """The second claim of every verdict."""
    paired = isinstance(seeds, int)
    before, after = (seeds, seeds) if isinstance(seeds, int) else seeds
    own, usual = f"{rate_bound(found.arm_collapses, after):.0%}", f"{rate_bound(found.baseline_collapses, before):.0%}"
    level = f"at {BOUND_CONFIDENCE:.0%} confidence"
    if not (found.arm_collapses or found.baseline_collapses):
        most = f"{rate_bound(0, min(before, after)):.0%}"
        return f"This is about runs that do not collapse. None did, so each arm's rate is at most {most}, {level}."
    among = "" if before == after else f" of {before} runs"
    counts = (
        f"{found.arm_collapses} of {after} runs of {arm} collapsed and {found.baseline_collapses}{among} "
        f"of {baseline}, so their rates are at most {own} and {usual}, {level}."
    )
    if found.judged_pairs == (before if paired else before + after):
        units = "pairs" if paired else "runs"
        return f"{counts} Too few {units} were free of collapses, so the difference is over all runs."
    against = ", which does not bear the others out" if found.verdict == "mixed" else ""
    return (
        f"{counts} Over all runs it was {number(means[1])} against {number(means[0])}, "
        f"a difference of {difference(found.all_runs_difference)}{against}."
    )
