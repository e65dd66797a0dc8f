"""Withholds a verdict that the runs do not carry: missing runs could overturn it, or it rests on unfair pairs."""

from collections.abc import Sequence

import numpy as np

from ablation.analysis.verdicts import Ruling, bears_out, is_decided, rule
from ablation.stats.intervals import compare

Scores = Sequence[float]  # one run's success on each problem
ScoredPair = tuple[Scores | None, Scores | None]  # the baseline's and the arm's, on one seed; None if it is missing


def rule_with_doubts(
    pairs: Sequence[ScoredPair],
    unfair: Sequence[str | None],
    confidence: float,
    margin: float,
    diverged: Sequence[tuple[bool, bool]] = (),
    repeated: bool = False,
) -> Ruling:
    """`unfair` says, for each pair, why its runs do not compare, if so. At least one pair must be whole.

    Neither doubt changes the interval, which is always that of the whole pairs.
    """

    def ruling_on(rows: Sequence[int]) -> Ruling:
        before, after = ([pairs[row][side] or () for row in rows] for side in (0, 1))
        return rule(before, after, confidence, margin, diverged and [diverged[row] for row in rows], repeated)

    whole = [row for row, pair in enumerate(pairs) if all(pair)]
    ruling = ruling_on(whole)
    if not is_decided(ruling.verdict, ruling.gain_ruled_out):
        return ruling
    if missing := sum(side is None for pair in pairs for side in pair):
        # A gain is most in danger if the arm's lost runs solved nothing and the baseline's all; and the other way.
        extremes = {"better": (0.0,), "equivalent": (0.0, 1.0)}.get(str(ruling.verdict), (1.0,))
        worst = [compare(*_filled(pairs, success), confidence=confidence) for success in extremes]
        if not all(bears_out(interval, ruling, margin) for interval in worst):
            return ruling.withheld(
                f"There is no verdict while {missing} of {2 * len(pairs)} runs are missing, "
                "since they could overturn it."
            )
    if causes := [cause for cause in unfair if cause]:
        fair = ruling_on([row for row in whole if not unfair[row]])
        if not (fair.gain_ruled_out if ruling.word == "no gain" else fair.verdict == ruling.verdict):
            return ruling.withheld(
                f"There is no verdict, because on {len(causes)} of {len(pairs)} seeds "
                f"{' or '.join(dict.fromkeys(causes))}, and the other seeds do not decide it by themselves."
            )
    return ruling


def _filled(pairs: Sequence[ScoredPair], arm_success: float) -> tuple[list[Scores], list[Scores]]:
    items = max(len(side) for pair in pairs for side in pair if side)
    baseline, arm = np.full(items, 1 - arm_success).tolist(), np.full(items, arm_success).tolist()
    return [before or baseline for before, _ in pairs], [after or arm for _, after in pairs]
