"""`ablate doctor`: tries a study's set-up on its real devices, before any of its budget is spent."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ablation.cli.arms import first_values, read_requests
from ablation.cli.compose import compose_with_hydra, split_arguments
from ablation.cli.views import say, under_headings
from ablation.errors import require
from ablation.runner import signals_as_interrupts
from ablation.study.doctor.examine import examine, follow_on_slurm, submit_to_slurm
from ablation.study.doctor.probes import PLANNED
from ablation.study.launch import slurm_options
from ablation.study.planning.draft import Draft, Request, unpriced_draft
from ablation.study.planning.model_files import find_model
from ablation.study.planning.sweep import naming, store_draft
from ablation.study.record.doctor import DOCTOR, Finding, read_examination

_USAGE = """\
usage: ablate doctor [key=value ...] [--config-dir DIR]
       ablate doctor DIR

Takes a study's own arguments, and tries what the study will need: the device, collectives, steps of each
implementation on the task and at the longest lengths, a weight sync, a checkpoint and its reload, and an evaluation on
dev. Exits with 1 if anything fails. With DIR, it prints an earlier result again.

  ablate doctor study=gpu                                  on this machine
  ablate doctor study=gpu hydra/launcher=submitit_slurm    as one Slurm job; study.wait=false does not follow it
  ablate plan study=gpu study.measured=DIR                 price the study from what was measured
  hydra.run.dir=DIR                                        where the result and the logs go"""


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_USAGE)
        return 0
    if len(argv) == 1 and "=" not in argv[0] and not argv[0].startswith(("-", "~")):
        folder = Path(argv[0])
        require((folder / DOCTOR).is_file(), f"{folder} holds no {DOCTOR}. If its job is still queued, wait for that.")
        return int(not _show(read_examination(folder).findings, folder))
    overrides, config_dir = split_arguments([word for word in argv if word not in ("-m", "--multirun")])
    root = Path(compose_with_hydra(first_values(overrides, config_dir), config_dir).hydra.run.dir).absolute()
    drafts = {name: _draft(name, request) for name, request in read_requests(overrides, config_dir).items()}
    folders = {name: root / str(number) if name else root for number, name in enumerate(drafts, 1)}
    for folder in folders.values():
        require(not (folder / PLANNED).exists(), f"{folder} holds an earlier result. Name another in hydra.run.dir.")
    passed = [_examine(*pair) for pair in under_headings({name: (drafts[name], folders[name]) for name in drafts})]
    return int(not all(passed))


def _draft(setting: str, request: Request) -> Draft:
    """Neither its price nor its estimated memory can refuse it: those are what is to be measured."""
    with naming(setting):
        draft = unpriced_draft(request)
        if draft.plan.slurm is not None:
            slurm_options.check_accepted(draft.plan)
        return replace(draft, model=find_model(draft.model.config, fetch_weights=True))


def _examine(draft: Draft, folder: Path) -> bool:
    plan = store_draft(draft, folder / PLANNED).plan
    if plan.slurm is None:
        say(f"Trying {plan.config.model.name} on this machine.")
        with signals_as_interrupts():  # or a probe would outlive the command, and keep its devices
            return _show(examine(folder), folder)
    job = submit_to_slurm(folder, plan)
    say(f"Submitted the Slurm job {job}. It goes on without this command; `ablate doctor {_quoted(folder)}` shows it.")
    return not plan.config.study.wait or _show(follow_on_slurm(folder, job), folder)


def _show(findings: Iterable[Finding], folder: Path) -> bool:
    failures = 0
    for finding in findings:
        say(str(finding))
        failures += not finding.passed
    if failures:
        say(f"{failures} failed. Mend that, and run the doctor again.")
    else:
        say(f"All passed. To price the study from these figures, add {_quoted(f'study.measured={folder}')}")
    return not failures


def _quoted(text: object) -> str:
    return shlex.quote(str(text))
