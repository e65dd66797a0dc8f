"""`ablate status DIR`: runs, states and budget. It changes nothing, so it is safe at any time."""

from argparse import ArgumentParser
from pathlib import Path

from ablation.cli.views import say, show_status, under_headings
from ablation.errors import UsageError
from ablation.study.launch import slurm
from ablation.study.store import read_studies


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate status", description="Show a study's jobs, their states and the budget.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    studies, queue = read_studies(parser.parse_args(argv).folder), None
    if next(iter(studies.values())).plan.slurm is not None:
        try:
            queue = slurm.queue()
        except UsageError as error:
            say(f"{error} States are as last recorded.")
    say(f"{next(iter(studies.values())).plan.command}\n")
    for study in under_headings(studies):
        show_status(study, queue)
        if refusal := slurm.last_refusal(study):
            waits = queue is not None and slurm.has_step(studies.values())
            say(f"{refusal}\n{'A step job will try again.' if waits else '`ablate resume` tries again.'}")
    if "" not in studies:
        spent = sum(study.spent_hours for study in studies.values())
        hours = sum(study.plan.budget_hours for study in studies.values())
        say(f"In all: {spent:.3f} of {hours:g} device-hours spent.")
    return 0
