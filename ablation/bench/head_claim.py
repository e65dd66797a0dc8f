"""What a head's timing says of its kernel, and of a whole step. It needs no torch."""

from dataclasses import dataclass
from statistics import fmean

from ablation.bench.timing import ArmTiming, HeadTiming
from ablation.stats.intervals import Interval
from ablation.stats.ratios import cost_ratio

PRECISION = 0.05  # a ratio is known once its interval lies within this share of it


@dataclass(frozen=True)
class HeadClaim:
    head_cost: Interval  # the head's time, over its time with the rival's kernel
    share: float  # of a step with the rival's kernel that the head takes
    step_cost: Interval  # a step's time, over its time with the rival's kernel


def is_known(ratio: Interval) -> bool:
    return ratio.high <= (1 + PRECISION) * ratio.mean


def claim_of(head: HeadTiming, arm: ArmTiming, confidence: float) -> HeadClaim | None:
    if len(head.seconds) < 2 or arm.error:
        return None
    ratio = cost_ratio(head.rival_seconds, head.seconds, confidence=confidence)
    rest = max(0.0, fmean(arm.step_seconds[batch] for batch in head.batches) - fmean(head.seconds))
    share = fmean(head.rival_seconds) / (rest + fmean(head.rival_seconds))
    return HeadClaim(ratio, share, Interval(*(1 - share * (1 - end) for end in (ratio.mean, ratio.low, ratio.high))))
