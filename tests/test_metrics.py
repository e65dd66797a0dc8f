"""The table of metrics agrees with what follows from it."""

from dataclasses import fields

from ablation.metrics import METRICS, StepRecord
from ablation.records import STEPS, Completion, Group, Problem
from ablation.storage.files import append_line
from ablation.storage.schema import to_plain
from ablation.study.record.results import RunResult
from ablation.study.record.runs import summarise_steps
from ablation.training.progress import step_record
from ablation.training.trainer import StepWork

ROWS = Completion((1,), False), Completion((1, 2, 3), True)
MIXED = Group(Problem("0", "", ""), (0,), ROWS, (1.0, 0.0), ("right", "truncated"), logged={"hits": 2.0})
FAILED = Group(Problem("1", "", ""), (0,), ROWS, (0.0, 0.0), ("wrong", "truncated"))
WORK = StepWork([MIXED, FAILED], 1.0, 2.0, 3.0, 0.5, 0.7, 1.5, None, {"kl": 0.1, "objective/ratio": 1.0})


def test_every_number_of_a_step_has_a_row():
    numbers = {each.name for each in fields(StepRecord) if each.type in (int, float, int | None, float | None)}
    assert numbers - {"step"} == set(METRICS)


def test_a_runs_result_has_a_field_for_each_total_and_mean():
    assert {name for name, row in METRICS.items() if row.over_run} <= {each.name for each in fields(RunResult)}


def test_a_record_holds_what_is_computed_tallied_and_given():
    record = step_record(1, 9.0, 4.0, WORK)
    assert (record.groups, record.reward, record.contrast_rate, record.useful_groups_per_second) == (2, 0.25, 0.5, 0.25)
    assert (record.completion_length, record.right_length, record.wrong_length) == (2, 1, 7 / 3)
    assert (record.kl, record.update_kl, record.metrics) == (0.1, None, {"objective/ratio": 1.0, "reward/hits": 2.0})
    assert (record.step_seconds, record.verify_seconds, record.grad_norm, record.entropy) == (4.0, 2.0, 0.7, 1.5)


def test_steps_from_before_a_metric_are_summarised_with_its_default(tmp_path):
    line = to_plain(step_record(1, 9.0, 4.0, WORK))
    for step in 1, 2:
        append_line(
            tmp_path / STEPS, {name: line[name] for name in line if not hasattr(StepRecord, name)} | {"step": step}
        )
    summary = summarise_steps(tmp_path)
    assert (summary["update_seconds"], summary["contrast_rate"], summary["checkpoint_seconds"]) == (6.0, 0.5, 0.0)
    assert "probe_gflops" not in summary
