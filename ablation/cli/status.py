"""`ablate status DIR`: runs, states and budget. It changes nothing, so it is safe at any time."""

from argparse import ArgumentParser
from pathlib import Path

from ablation.cli.views import say, show_status
from ablation.errors import UsageError
from ablation.study.launch import slurm
from ablation.study.record.study import read_study


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate status", description="Show a study's jobs, their states and the budget.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    study, queue = read_study(parser.parse_args(argv).folder), None
    if study.plan.slurm is not None:
        try:
            queue = slurm.queue()
        except UsageError as error:
            say(f"{error} States are as last recorded.")
    show_status(study, queue)
    return 0
