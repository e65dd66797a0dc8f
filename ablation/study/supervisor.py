"""python -m ablation.study.supervisor STUDY ATTEMPT. Scripts that wait in Slurm's queue name this module."""

import sys
from pathlib import Path

from ablation.study.launch.supervisor import main

if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
