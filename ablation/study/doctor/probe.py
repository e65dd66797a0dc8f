"""The process of one probe, on one rank."""

import os
import sys
from pathlib import Path

from ablation.storage.files import write_json
from ablation.study.doctor.probes import PLANNED, probe_file, probes_of, scratch
from ablation.study.jobs.worker import ending_of
from ablation.study.record.processes import STARTED_AT
from ablation.study.store import read_study


def main(folder: Path, number: int) -> int:
    study = read_study(folder / PLANNED)
    try:
        from ablation.study.doctor.probing import run_probe

        reading = run_probe(study, probes_of(study.plan)[number], scratch(folder), float(os.environ[STARTED_AT]))
    except BaseException as error:  # a user's code may call sys.exit
        ending = ending_of(error)
        print(ending.traceback, file=sys.stderr, flush=True)
        # When one rank fails the others follow with errors of their own, which say less.
        if not (failure := probe_file(folder, number, "failure.json")).exists():
            write_json(failure, ending)
        return 1
    if os.environ.get("RANK", "0") == "0":
        write_json(probe_file(folder, number, "json"), reading)
    return 0


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), int(sys.argv[2])))  # tearing torch down can hang on a library's threads
