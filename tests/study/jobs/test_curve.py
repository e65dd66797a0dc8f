"""The curve's marks, on a clock that only steps, stalls and evaluations move."""

from types import SimpleNamespace

import pytest
import torch

from ablation.errors import Interrupted
from ablation.records import Problem
from ablation.storage.files import read_lines
from ablation.study.budget.clock import AllowanceClock
from ablation.study.jobs.curve import CurveRecorder
from ablation.study.record.runs import checkpointed_seconds
from ablation.training.progress import Progress
from ablation.training.run import train

PROBLEMS = [Problem(str(n), f"min({n}, 7) =", "7") for n in range(10, 50)]
SMALL = ("verifier=random", "optimizer.lr=1e-2", "sampling.prompts_per_step=2", "sampling.group_size=4")


def fingerprint(policy):
    return float(sum(weight.detach().double().abs().sum() for weight in policy.trainable().values()))


@pytest.fixture
def run(load_tiny, tmp_path, monkeypatch):
    """Trains on an allowance of 40. A step takes 3, of which 1 passes after its weights have moved."""
    now, weights = [0.0], {}
    for module, reading in ("study.budget.clock", "monotonic"), ("training.progress", "perf_counter"):
        monkeypatch.setattr(f"ablation.{module}.time", SimpleNamespace(**{reading: lambda: now[0]}))
    next_step, record = Progress.next_step, Progress.record

    def run(name, *overrides, curve=True, startup=2.0, stalls=None, stop_after=None):
        config, policy = load_tiny(*SMALL, *overrides)
        folder = tmp_path / name
        clock = AllowanceClock(40.0, checkpointed_seconds(folder), 1, now[0])
        now[0] += startup

        def begin(progress):
            weights[name, progress.step] = fingerprint(policy)
            monkeypatch.setattr(clock, "stop_requested", lambda: progress.step == stop_after)
            going = next_step(progress)
            now[0] += going * (2 + (stalls or {}).get(progress.step + 1, 0))
            return going

        def end(progress, work):
            now[0] += 1
            record(progress, work)

        def evaluate(mark):
            now[0] += 100
            torch.rand(9)
            return [fingerprint(policy)]

        monkeypatch.setattr(Progress, "next_step", begin)
        monkeypatch.setattr(Progress, "record", end)
        recorder = CurveRecorder(policy, folder, clock, config.budget.steps, evaluate) if curve else None
        steps = train(config, policy, PROBLEMS, folder, clock, observer=recorder)
        points = recorder.finish(steps, [fingerprint(policy)]).points if curve else ()
        assert [point.scores[0] for point in points] == [weights[name, point.step] for point in points]
        times = [line["device_seconds"] for line in read_lines(folder / "steps.jsonl")]
        return [point.step for point in points], (times, fingerprint(policy)), sum(p.device_seconds for p in points)

    return run


@pytest.mark.parametrize("trainer", ["native", "trl"])
@pytest.mark.parametrize(("steps", "expected"), [("null", [2, 6, 9, 12]), (6, [1, 3, 4, 6])])
def test_each_mark_has_the_last_step_finished_by_then_and_training_is_the_same(run, trainer, steps, expected):
    settings = (f"trainer={trainer}", f"budget.steps={steps}")
    marks, training, paid = run("with", *settings)
    assert (marks, paid) == (expected, 300)
    assert training == run("without", *settings, curve=False)[1]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"startup": 12.0}, [0, 2, 6, 9]),
        ({"startup": 0.0, "stalls": {2: 15}}, [1, 1, 5, 8]),  # it seemed far from the marks, and passed two
    ],
)
def test_marks_before_the_first_step_within_a_stall_and_after_the_last(run, conditions, expected):
    assert run("run", **conditions)[0] == expected


@pytest.mark.parametrize(("steps", "stop_after"), [("null", 3), ("null", 6), (6, 3), (6, 5)])
def test_a_resumed_run_has_the_curve_of_one_left_alone(run, steps, stop_after):
    with pytest.raises(Interrupted):
        run("broken", f"budget.steps={steps}", stop_after=stop_after)
    assert run("broken", f"budget.steps={steps}") == run("alone", f"budget.steps={steps}")


def test_marks_of_steps_that_a_kill_lost_are_taken_again(run, tmp_path):
    with pytest.raises(Interrupted):
        run("broken", stop_after=7)
    (tmp_path / "broken" / "checkpoint.safetensors").unlink()
    assert run("broken", startup=12.0)[0] == [0, 2, 6, 9]
