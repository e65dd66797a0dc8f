"""`ablate resume DIR`: finish a study, or a single run, from its frozen plan."""

from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from ablation.cli.compose import compose_config
from ablation.cli.driving import finish
from ablation.cli.joint import finish_joint
from ablation.cli.views import say
from ablation.errors import UsageError, require
from ablation.study.launch.control import reopen
from ablation.study.planning.frozen import check_unchanged
from ablation.study.planning.own_code import freeze_code
from ablation.study.record.joint import read_studies
from ablation.study.record.plan import Plan
from ablation.study.record.study import Study


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="ablate resume", description="Finish a study or a run. No finished run is repeated.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--retry-failed", action="store_true", help="try failed jobs again; earlier attempts are kept")
    arguments, unknown = parser.parse_known_args(argv)
    require(
        not unknown,
        f"resume runs the frozen plan, and cannot take {' '.join(unknown)}. `ablate extend` adds hours or arms.",
    )
    studies = read_studies(arguments.folder)
    for note in dict.fromkeys(note for study in studies.values() for note in require_unchanged(study)):
        say(f"Note: {note}")
    for name, study in studies.items():
        freeze_code(study.folder, study.plan.arms)
        studies[name] = reopen(study, retry_failed=arguments.retry_failed)
    return finish(studies[""]) if "" in studies else finish_joint(arguments.folder)


def require_unchanged(study: Study) -> list[str]:
    """Returns what has changed since planning, and is only worth a note."""
    notes = check_unchanged(study)
    _check_tolerances(study.plan)
    return notes


def _check_tolerances(plan: Plan) -> None:
    """Jobs never read YAML, but whoever has edited the tolerances expects the new ones to count."""
    gate = plan.config.gate
    with suppress(UsageError):  # the config files may be gone, and the frozen plan needs none
        overrides = [override for override in plan.overrides if override.lstrip("+").startswith(("gate", "study="))]
        gate = compose_config(overrides, plan.config_dir if Path(plan.config_dir or "").is_dir() else None).gate
    require(
        plan.single or gate == plan.config.gate,
        "The gate's tolerances in the config files have changed since planning. Put them back, or start a new study.",
    )
