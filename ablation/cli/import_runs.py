"""`ablate import-runs FILE... --baseline ARM --out DIR`: verdicts and a report for runs trained elsewhere."""

import shlex
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

from ablation.cli.report import show_report
from ablation.study.importing.options import ImportOptions


def main(argv: list[str]) -> int:
    given = vars(_parser().parse_intermixed_args(argv))
    files, folder = given.pop("files"), given.pop("out").expanduser()

    from ablation.cli.views import say  # here, so that --help answers at once
    from ablation.study.importing.gather import gather, store

    imported = gather(files, ImportOptions(**given), shlex.join(["ablate", "import-runs", *argv]))
    store(imported, folder)
    if (page := folder / "report.html").exists():  # it is written last
        say(f"{folder} holds this import already, and was left as it is.\nReport: {page}")
        return 0

    from ablation.report.build import write_report

    for scratch in folder.rglob(".*.partial"):  # of this import, when it was killed
        scratch.unlink(missing_ok=True)
    for note in imported.notes:
        say(f"{note}\n")
    show_report(write_report(folder))
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="ablate import-runs",
        description="Make a study's folder and report from runs that were trained elsewhere. A FILE is a table with "
        "the columns arm, seed, step and success, a table with a column for each run, TRL's trainer_state.json or "
        "output folder, or a file of verl's file logger. Where it cannot tell how to read one, it exits 2 and asks.",
        argument_default=SUPPRESS,
    )
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="a path, or a name for its run and the path: grpo-seed0=PATH")
    add("--baseline", metavar="ARM", required=True, help="the arm that the others are compared with")
    add("--out", metavar="DIR", required=True, type=Path, help="a new or empty folder")

    add = parser.add_argument_group("reading").add_argument
    for role in "arm", "seed", "step":
        add(f"--{role}-column", metavar="NAME", help=f"the column that holds the {role}")
    add(
        "--success-column", metavar="NAME", action="append", help="the column or logged metric that is held-out success"
    )
    add("--where", metavar="COLUMN=VALUE", action="append", help="read only these rows")
    add("--names", metavar="PATTERN", help="how the name of a file or a run gives arm and seed: '{arm}_run{seed}*'")
    add("--scale", choices=("share", "percent"), help="whether scores go to 1 or to 100")
    add("--duplicates", choices=("first", "last", "mean"), help="which to take of a run's scores at one step")
    add("--encoding", help="of text files, if it is not found by itself")

    add = parser.add_argument_group("judging").add_argument
    add("--metric", choices=("final", "curve"), help="the last score (default), or the mean over the curve")
    add("--margin", type=float, help=f"differences inside it are equivalent (default {ImportOptions.margin})")
    add("--at", metavar="STEP|end", type=step, help="where to compare (default: the last step that all runs reached)")
    add("--stopped", choices=("missing", "diverged"), help="what a run is that ended before then (default missing)")
    add(
        "--pairing",
        choices=("auto", "shared", "none"),
        help="by seed if arms have the same seeds (auto), always, never",
    )
    return parser


def step(text: str) -> float | str:
    """Argparse names this function in its message."""
    if text != "end" and not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return text if text == "end" else float(text)
