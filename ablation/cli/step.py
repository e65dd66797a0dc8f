"""The Slurm job that follows each wave of a study: it submits the next, or writes the report.

Usage: python -m ablation.cli.step STUDY
"""

import sys
from pathlib import Path

from ablation.cli.driving import conclude, move_on_slurm
from ablation.errors import UsageError
from ablation.study.record.study import read_study

if __name__ == "__main__":
    study = read_study(Path(sys.argv[1]))
    try:
        sys.exit(0 if move_on_slurm(study) else conclude(study.reread()))
    except UsageError as error:
        sys.exit(str(error))
