"""Withholds a verdict that the runs do not carry: missing runs could overturn it, or it rests on unfair pairs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ablation.analysis.verdicts import Ruling, is_decided, rule

Scores = Sequence[float]  # one run's success on each problem
ScoredPair = tuple[Scores | None, Scores | None]  # the baseline's and the arm's, on one seed; None if it is missing


def rule_with_doubts(
    pairs: Sequence[ScoredPair], unfair: Sequence[str | None], confidence: float, margin: float
) -> Ruling:
    """`unfair` says, for each pair, why its runs do not compare, if so. At least one pair must be whole.

    The interval is always that of all whole pairs: dropping runs by how they went would bias it.
    """

    def ruling_on(chosen: Sequence[ScoredPair]) -> Ruling:
        whole = [(before, after) for before, after in chosen if before and after]
        return rule([before for before, _ in whole], [after for _, after in whole], confidence, margin)

    ruling = ruling_on(pairs)
    if not is_decided(ruling.verdict, ruling.gain_ruled_out):
        return ruling
    if missing := sum(side is None for pair in pairs for side in pair):
        # A gain is most in danger if the arm's lost runs solved nothing and the baseline's all; and the other way.
        extremes = {"better": (0.0,), "equivalent": (0.0, 1.0)}.get(str(ruling.verdict), (1.0,))
        ruling = _if_upheld(
            ruling,
            [ruling_on(_filled(pairs, success)) for success in extremes],
            f"There is no verdict while {missing} of {2 * len(pairs)} runs are missing, since they could overturn it.",
        )
    if ruling.verdict and (causes := [cause for cause in unfair if cause]):
        ruling = _if_upheld(
            ruling,
            [ruling_on([pair for pair, cause in zip(pairs, unfair, strict=True) if not cause])],
            f"There is no verdict, because on {len(causes)} of {len(pairs)} seeds "
            f"{' or '.join(dict.fromkeys(causes))}, and the other seeds do not decide it by themselves.",
        )
    return ruling


def _if_upheld(ruling: Ruling, others: Sequence[Ruling], reason: str) -> Ruling:
    no_gain = ruling.gain_ruled_out and all(other.gain_ruled_out for other in others)
    upheld = no_gain if ruling.verdict == "inconclusive" else all(other.verdict == ruling.verdict for other in others)
    return replace(ruling, gain_ruled_out=no_gain) if upheld else Ruling(None, ruling.difference, reason=reason)


def _filled(pairs: Sequence[ScoredPair], arm_success: float) -> list[ScoredPair]:
    items = max(len(side) for pair in pairs for side in pair if side)
    baseline, arm = np.full(items, 1 - arm_success).tolist(), np.full(items, arm_success).tolist()
    return [(before or baseline, after or arm) for before, after in pairs]
