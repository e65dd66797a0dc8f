"""The doctor as one Slurm job, which asks for what a run would."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from ablation.storage.files import write_text
from ablation.study.doctor.examine import UNFINISHED
from ablation.study.doctor.probes import probes_of
from ablation.study.launch import slurm
from ablation.study.launch.slurm_cluster import call
from ablation.study.launch.slurm_options import job_options
from ablation.study.record.doctor import DOCTOR, Examination, Finding
from ablation.study.record.plan import Plan
from ablation.study.record.processes import python_command
from ablation.study.record.results import read_record

_LOG = "slurm.log"
_POLL_SECONDS = 2.0
_PROBE_SECONDS = 300.0  # beside its estimated steps
_PROBE_STEPS = 12  # estimated ones: a step at the longest lengths takes several


def submit(folder: Path, plan: Plan) -> str:
    """Returns the job's id."""
    devices = plan.config.runtime.world_size
    seconds = len(probes_of(plan)) * (_PROBE_SECONDS + _PROBE_STEPS * max(plan.estimate.steps.values()) / devices)
    # It has no checkpoint to go on from.
    options = [flag for flag in job_options(plan, devices, seconds) if not flag.startswith(("--signal", "--requeue"))]
    command = shlex.join(python_command("ablation.study.doctor.examine", folder))
    write_text(
        folder / "doctor.sh", "\n".join(["#!/bin/bash", *((plan.slurm or {})["setup"] or []), f"exec {command}\n"])
    )
    places = f"--chdir={folder}", f"--output={str(folder / _LOG).replace('%', '%%')}"
    job = call("sbatch", "--parsable", "--no-requeue", *places, *options, str(folder / "doctor.sh"))
    return job.strip().partition(";")[0]


def follow(folder: Path, job: str) -> Iterator[Finding]:
    """Yields each finding as the job makes it."""
    shown, is_there = 0, True
    while is_there:
        time.sleep(_POLL_SECONDS)
        is_there = job in slurm.queue()
        found = read_record(Examination, folder / DOCTOR)
        findings = found.findings if found else (UNFINISHED,)
        yield from (finding for finding in findings[shown:] if finding != UNFINISHED)
        if UNFINISHED not in findings:
            return
        shown = len(findings) - 1
    fix = f"If Slurm ended it, raise hydra.launcher.timeout_min or hydra.launcher.mem_gb. See {folder / _LOG}"
    yield Finding("doctor", False, f"Its job {job} ended before it had finished.", fix)
