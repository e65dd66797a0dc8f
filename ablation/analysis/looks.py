"""Which look an arm is judged on, and which look would come next."""

from collections.abc import Container, Mapping, Sequence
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
    undecided: Mapping[str, Wave],
    waves: Sequence[Wave],
    planned_looks: int,
    baselines: Mapping[str, str] | None = None,
    outdated: Container[tuple[str, int]] = (),
) -> list[Wave]:
    """The waves that double the seeds of undecided arms. Each arm comes with its last look; `waves` are the study's.

    An arm that `baselines` does not name is compared with the first of its look. `outdated` has the arm and seed
    of each run that an earlier scoring rule scored.
    """
    added: list[Wave] = []
    for last in (wave for wave in waves if wave in undecided.values()):
        judged = [name for name, look in undecided.items() if look == last]
        needed = {*judged, *((baselines or {}).get(name, last.arms[0]) for name in judged)}
        arms = tuple(name for name in last.arms if name in needed)
        supporting = tuple(name for name in arms[1:] if name not in judged)
        changed = any((name, seed) in outdated for name in arms for seed in last.seeds)
        wave = replace(last, arms=arms, look=last.look + 1, prices={}, supporting=supporting, rule_changed=changed)
        # A planned look has its own share of the error rate, whichever seeds it is judged on.
        kept = () if changed else last.seeds
        if wave.look > planned_looks:  # the earlier seeds led to this look, so they cannot also be its evidence
            kept, confidence = (), 1 - (1 - last.confidence) / _UNPLANNED_STRICTNESS
            wave = replace(wave, confidence=confidence, after_results=True)
        seeds = kept + new_seeds([*waves, *added], last.stage, 2 * len(last.seeds) - len(kept))
        added.append(replace(wave, seeds=seeds))
    return added
