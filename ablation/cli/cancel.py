"""`ablate cancel DIR`: stop a study's jobs, keeping all that they have done."""

from argparse import ArgumentParser
from pathlib import Path

from ablation.cli.views import say
from ablation.study.launch.control import cancel, mark_cancelled
from ablation.study.store import read_sweep


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate cancel", description="Checkpoint and stop a study's jobs; `resume` goes on.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    studies = read_sweep(parser.parse_args(argv).folder).studies.values()
    for study in studies:  # all first, or a driver would go on to the next setting
        mark_cancelled(study)
    stopping = [attempt.reservation.job for study in studies for attempt in cancel(study).open_attempts]
    say(f"Cancelled {sum(len(study.open_attempts) for study in studies)} job(s). `ablate resume` goes on from here.")
    if stopping:
        say(f"Still writing a checkpoint: {', '.join(stopping)}.")
    return 0
