"""python -m ablation.study.worker STUDY ATTEMPT. Supervisors of every release start this module."""

import sys
from pathlib import Path

from ablation.study.jobs.worker import main

if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
