import math
import os
from types import SimpleNamespace

import pytest

from ablation.config.support import check_supported
from ablation.errors import UsageError
from ablation.records import Problem
from ablation.storage.files import read_lines
from ablation.training.run import train
from ablation.training.trackers import Mirror

CLOCK = SimpleNamespace(spent=lambda: 0.0, wall_seconds_left=lambda: math.inf, stop_requested=lambda: False)


@pytest.fixture
def run(load_tiny, tmp_path):
    def run(*overrides):
        config, policy = load_tiny("budget.steps=3", *overrides)
        train(config, policy, [Problem(str(n), f"{n} =", "7") for n in range(20)], tmp_path, CLOCK)
        return read_lines(tmp_path / "steps.jsonl")

    return run


def test_tensorboard_mirrors_the_steps(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    steps = run("tracker=tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("completion_length")
    assert [(event.step, event.value) for event in events] == [(s["step"], s["completion_length"]) for s in steps]


def test_wandb_mirrors_the_steps_offline(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    steps = run("tracker=wandb", "tracker.mode=offline")
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(str(step["completion_length"]).encode() in log.read_bytes() for step in steps)
    assert "goes on without it" not in caplog.text


@pytest.mark.parametrize(
    ("variables", "keys", "folder", "expected"),
    [
        ("", "", "s/runs/a", {"mode": "online", "project": "grpo-ablation", "run_group": "s", "run_name": "a"}),
        ("MODE=offline", "", "a", {"mode": "offline"}),
        ("MODE=disabled", "tracker.mode=online", "a", {"mode": "disabled"}),
        ("MODE=online PROJECT=p", "tracker.mode=offline tracker.project=q", "a", {"mode": "offline", "project": "q"}),
        ("PROJECT=p ENTITY=e RUN_GROUP=g", "", "s/runs/a", {"project": "p", "entity": "e", "run_group": "g"}),
        ("DIR=d NAME=n RESUME=never", "", "a", {"root_dir": "d", "run_name": "n", "resume": "never"}),
        ("RUN_ID=i INIT_TIMEOUT=7", "", "a", {"run_id": "i", "init_timeout": 7}),
    ],
)
def test_the_users_wandb_settings_win(tiny_config, tmp_path, monkeypatch, variables, keys, folder, expected):
    import wandb

    def init(config, settings):  # in W&B's order: the environment, and then the arguments
        used.update_from_env_vars(os.environ)
        used.update_from_settings(settings)

    used = wandb.Settings(project="never started")
    others = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    monkeypatch.setattr(os, "environ", others | dict(f"WANDB_{each}".split("=") for each in variables.split()))
    monkeypatch.setattr(wandb, "init", init)
    Mirror(tiny_config("tracker=wandb", *keys.split()), tmp_path / folder)
    assert {key: getattr(used, key) for key in expected} == expected
    assert not wandb.env.error_reporting_enabled()


def test_a_failing_tracker_does_not_cost_the_run(run, monkeypatch, caplog):
    monkeypatch.setattr("ablation.training.trackers.TensorBoard.log", lambda *_: 1 / 0)
    assert len(run("tracker=tensorboard")) == 3
    assert caplog.text.count("goes on without it") == 1


def test_a_missing_tracker_is_refused_at_planning(tiny_config, monkeypatch):
    monkeypatch.setattr("ablation.config.options.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install wandb"):
        check_supported(tiny_config("tracker=wandb"))
