import json
import time
from dataclasses import fields, replace

import pytest

from ablation.records import ItemOutcome, StepRecord
from ablation.storage.schema import to_plain

pytestmark = pytest.mark.long

SWEEP = ("optimizer.lr=range(1,51)", "seed=range(10)", "budget.hours=100")


def test_plan_status_and_report_cover_500_runs(rehearse, ablate):
    """The runs are made up, with 100 steps and 128 items each. Run with -s to see the commands' times."""
    play = rehearse(*SWEEP)
    play.EVALUATION = replace(
        play.EVALUATION, items=tuple(ItemOutcome(str(n), "", (n < 64,) * 4, False) for n in range(128))
    )
    play.pass_checks()
    study, line = play.study, {field.name: 1 for field in fields(StepRecord)} | {"outcomes": {}}
    line |= {"reward_terms": {"correct": 1}, "metrics": {}}
    steps = "".join(json.dumps(line | {"step": step, "device_seconds": 6.0 * step}) + "\n" for step in range(1, 101))
    for attempt in play.launch(*play.due()):
        job = study.plan.jobs[attempt.reservation.job]
        play.complete(attempt, config=to_plain(job.arm.config), steps=100)
        (study.job_folder(job) / "steps.jsonl").write_text(steps)

    for arguments, expected in (
        (("plan", ablate.tiny[0], *SWEEP), "500 runs x"),
        (("status", study.folder), "Runs: 500 completed."),
        (("report", study.folder), "report.html"),
    ):
        start = time.monotonic()
        assert expected in ablate.run(*arguments)
        print(f"{arguments[0]}: {time.monotonic() - start:.1f} s")
    assert len((study.folder / "runs.csv").read_text().splitlines()) == 501
