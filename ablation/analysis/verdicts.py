"""The rule that turns two tables of success into a verdict.

A few seeds cannot bound the mean over all runs, since a collapse that was never seen leaves no trace. So the rule
judges the runs that did not collapse, and counts the collapses apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ablation.stats.collapses import COLLAPSED, FAILED, runs_under
from ablation.stats.intervals import Interval, compare, paired_tables

ArmVerdict = Literal["better", "worse", "equivalent", "inconclusive", "mixed"]

MIN_SEEDS = 3


@dataclass(frozen=True, kw_only=True)
class Ruling:
    verdict: ArmVerdict | None = None
    difference: Interval | None = None  # over the pairs in which neither run collapsed
    gain_ruled_out: bool = False  # a gain as large as the margin
    reason: str | None = None  # why there is no verdict, or why the interval did not decide it
    all_runs_difference: Interval | None = None
    judged_pairs: int = 0  # those that `difference` covers: all of them, if under two are free of collapses
    baseline_collapses: int = 0
    arm_collapses: int = 0

    @property
    def word(self) -> str | None:
        """The verdict as a reader sees it."""
        return "no gain" if self.verdict == "inconclusive" and self.gain_ruled_out else self.verdict

    def withheld(self, reason: str) -> "Ruling":
        return replace(self, verdict=None, gain_ruled_out=False, reason=reason)


def rule(
    baseline: ArrayLike,
    arm: ArrayLike,
    confidence: float,
    margin: float,
    diverged: Sequence[tuple[bool, bool]] = (),
    repeated: bool = False,
) -> Ruling:
    """From two seeds x items tables. `repeated` says that a gated arm took its baseline's very steps."""
    if (seeds := len(np.asarray(baseline))) < MIN_SEEDS:
        return Ruling(reason=f"A verdict needs {MIN_SEEDS} paired seeds, and it has {seeds}.")
    before, after = paired_tables(baseline, arm)
    all_runs = compare(before, after, confidence=confidence)
    lost = np.array(diverged or [(False, False)] * seeds).T
    collapsed, failed = (lost | [runs_under(cut, before), runs_under(cut, after)] for cut in (COLLAPSED, FAILED))
    kept = judged_rows(collapsed)
    # A run near the line of a collapse may be an ordinary one, so the interval must hold with and without it.
    strict, lenient = (
        all_runs if rows.all() else compare(before[rows], after[rows], confidence=confidence)
        for rows in (kept, judged_rows(failed))
    )
    difference = Interval(strict.mean, min(strict.low, lenient.low), max(strict.high, lenient.high))
    ruling = Ruling(
        verdict=judge(difference, margin),
        difference=difference,
        gain_ruled_out=difference.high < margin,
        all_runs_difference=all_runs,
        judged_pairs=int(kept.sum()),
        baseline_collapses=int(collapsed[0].sum()),
        arm_collapses=int(collapsed[1].sum()),
    )
    if not (before.any() or after.any()):
        reason = "No run of either arm solved an item, so the metric cannot tell them apart."
        return replace(ruling, verdict="inconclusive", gain_ruled_out=False, reason=reason)
    if repeated and np.array_equal(before, after):
        none = Interval(0.0, 0.0, 0.0)
        return replace(ruling, verdict="equivalent", gain_ruled_out=True, difference=none, all_runs_difference=none)
    excess = [int(each[1].sum() - each[0].sum()) for each in (collapsed, failed)]
    more, fewer = max(excess) > 0, min(excess) < 0
    against = {"better": more, "worse": fewer, "no gain": fewer, "equivalent": more or fewer}.get(str(ruling.word))
    if against and not bears_out(all_runs, ruling, margin):
        return replace(ruling, verdict="mixed", gain_ruled_out=False)
    return replace(ruling, gain_ruled_out=ruling.gain_ruled_out and (not fewer or all_runs.high < margin))


def judged_rows(collapsed: np.ndarray) -> np.ndarray:
    """From a row of collapses for each arm. An interval takes two pairs, so with fewer left, all are judged."""
    kept = ~(collapsed[0] | collapsed[1])
    return kept if kept.sum() >= 2 else np.ones_like(kept)


def judge(difference: Interval, margin: float) -> ArmVerdict:
    if -margin < difference.low and difference.high < margin:
        return "equivalent"
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "inconclusive"


def bears_out(difference: Interval, ruling: Ruling, margin: float) -> bool:
    """Whether another interval makes the claim of a decided ruling too."""
    return difference.high < margin if ruling.word == "no gain" else judge(difference, margin) == ruling.verdict


def is_decided(verdict: ArmVerdict | None, gain_ruled_out: bool) -> bool:
    return gain_ruled_out or verdict in ("better", "worse", "equivalent")
