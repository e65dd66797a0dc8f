"""`ablate report DIR`."""

import argparse
from pathlib import Path

from ablation.printable import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ablate report",
        description="Write a study's report.html, report.md, runs.csv and verdict.json from its stored files. "
        "The study may be unfinished. Exits 1 if it refused a comparison, because runs differ in what is frozen.",
    )
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder of a study, or of a single run")
    folder = parser.parse_args(argv).folder

    from ablation.report.build import write_report  # here, so that --help answers at once
    from ablation.report.joint import write_reports
    from ablation.study.record.joint import is_joint

    report = write_reports(folder) if is_joint(folder) else write_report(folder)
    print(*report.sentences, *report.advice, f"Report: {printable(str(report.html))}", sep="\n\n")
    return int(report.refused)
