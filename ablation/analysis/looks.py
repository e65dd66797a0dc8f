"""Which look an arm is judged on, and which look would come next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ablation.study.record.study import Study
from ablation.study.record.waves import Arm, Wave, new_seeds

# A look past the planned ones may err this many times less often than the one before it, so that any number of them
# together risk a ninth of what one planned look does.
_UNPLANNED_STRICTNESS = 10


def last_complete_look(study: Study, arm: Arm) -> Wave | None:
    """The last in which every run of the arm and of its baseline has ended, well or not."""
    sides = (study.baseline_of(arm), arm)
    unfinished = {run.job.seed for side in sides for run in study.runs_of(side) if run.result.status == "interrupted"}
    return next((look for look in reversed(study.plan.looks_at(arm)) if unfinished.isdisjoint(look.seeds)), None)


def next_looks(
    undecided: Mapping[str, Wave], waves: Sequence[Wave], planned_looks: int, baselines: Mapping[str, str] | None = None
) -> list[Wave]:
    """The waves that double the seeds of undecided arms. Each arm comes with its last look; `waves` are the study's.

    An arm that `baselines` does not name is compared with the first of its look.
    """
    added: list[Wave] = []
    for last in (wave for wave in waves if wave in undecided.values()):
        judged = [name for name, look in undecided.items() if look == last]
        needed = {*judged, *((baselines or {}).get(name, last.arms[0]) for name in judged)}
        arms = tuple(name for name in last.arms if name in needed)
        supporting = tuple(name for name in arms[1:] if name not in judged)
        wave = replace(last, arms=arms, look=last.look + 1, prices={}, supporting=supporting)
        if wave.look <= planned_looks:
            wave = replace(wave, seeds=last.seeds + new_seeds([*waves, *added], last.stage, len(last.seeds)))
        else:  # the earlier seeds led to this look, so they cannot also be its evidence
            seeds = new_seeds([*waves, *added], last.stage, 2 * len(last.seeds))
            confidence = 1 - (1 - last.confidence) / _UNPLANNED_STRICTNESS
            wave = replace(wave, seeds=seeds, confidence=confidence, after_results=True)
        added.append(wave)
    return added
