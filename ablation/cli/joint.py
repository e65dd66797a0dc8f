"""Starts a study, which may be one for each setting of a frozen key, and sees all of them through to one report."""

from collections.abc import Sequence
from pathlib import Path

from ablation.analysis.forecast import read_prior
from ablation.cli.driving import Drive, account_for_runs, run_to_the_end, tell_report
from ablation.cli.plan import show_plans
from ablation.cli.settings import read_requests
from ablation.cli.views import say
from ablation.errors import UsageError
from ablation.study.launch import local
from ablation.study.planning.draft import create_study
from ablation.study.planning.joint import create_joint
from ablation.study.record.code import changed_code
from ablation.study.record.study import Study
from ablation.study.store import read_joint


def create_studies(overrides: Sequence[str], config_dir: str | None, folder: Path) -> dict[str, Study]:
    """Freezes the plans and shows them. A study without settings has the name ""."""
    requests = read_requests(overrides, config_dir)
    prior = read_prior(next(iter(requests.values())).arms[0].config.study)
    studies = {"": create_study(requests[""], folder)} if "" in requests else create_joint(requests, folder).studies
    show_plans({name: study.plan for name, study in studies.items()}, prior)
    return studies


def finish_joint(folder: Path, drive: Drive = local.drive, *, wait: bool | None = None) -> int:
    """Returns the exit status. A setting that cannot train does not stop the others."""
    joint = read_joint(folder)
    say(f"Study folder: {joint.folder}")
    if not run_to_the_end(joint.studies, joint.folder, drive, wait):
        return 0
    from ablation.report.joint import write_reports  # pandas and matplotlib are slow to load

    report, studies = write_reports(folder), list(read_joint(folder).studies.values())
    for study in studies:
        if (changed := changed_code(study.folder, study.plan.arms)) and study.waiting_runs:
            raise UsageError(changed)
    tell_report(studies, report)
    return account_for_runs(studies, joint.folder) or int(any(study.refusal for study in studies))
