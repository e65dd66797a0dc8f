"""`ablate cancel DIR`: stop a study's jobs, keeping all that they have done."""

from argparse import ArgumentParser
from pathlib import Path

from ablation.cli.views import say
from ablation.study.launch.control import cancel
from ablation.study.record.study import read_study


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate cancel", description="Checkpoint and stop a study's jobs; `resume` goes on.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    study = read_study(parser.parse_args(argv).folder)
    stopping = [attempt.reservation.job for attempt in cancel(study).open_attempts]
    say(f"Cancelled {len(study.open_attempts)} job(s). `ablate resume` goes on from here.")
    if stopping:
        say(f"Still writing a checkpoint: {', '.join(stopping)}.")
    return 0
