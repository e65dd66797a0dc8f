"""The Slurm job that follows each wave of a study: it submits the next, or writes the report.

Usage: python -m ablation.cli.step STUDY
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ablation.cli.terminal import Terminal
from ablation.errors import UsageError
from ablation.runner import conclude, move_on_slurm
from ablation.study.launch import slurm
from ablation.study.launch.slurm_cluster import will_pass
from ablation.study.record.study import Study
from ablation.study.store import Sweep, home_of, read_study, read_sweep


def main(folder: Path) -> int:
    """It also sees to the other settings of its sweep that Slurm had no room for."""
    own = read_study(folder)
    settings = read_sweep(home_of(own)).studies.values()
    waiting = [each for each in settings if each.folder != own.folder and slurm.last_refusal(each)]
    status, must_retry = 0, False
    for study in own, *waiting:
        try:
            status |= 0 if move_on_slurm(study, is_step=True) else conclude(Sweep.of(study.reread()), Terminal())
        except UsageError as error:
            print(error, file=sys.stderr, flush=True)
            status, must_retry = 1, must_retry or will_pass(error)
    if must_retry and not _has_successor(settings):
        slurm.requeue_self()  # which keeps its place in the queue, and tries again in a few minutes
    return status


def _has_successor(settings: Iterable[Study]) -> bool:
    """A step job that is already running may be about to leave the retry to this one."""
    with suppress(UsageError):
        return slurm.has_step(settings, "PENDING")
    return False


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
