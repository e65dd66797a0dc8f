import pytest

from ablation.bench.arms import time_arms
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.training.dense import DenseUpdate
from ablation.training.packed import PackedUpdate

SMALL = ("sampling.prompts_per_step=2", "sampling.group_size=4", "optimizer.lr=0.1")


@pytest.fixture(scope="module")
def data(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_splits(prepare_splits(tiny_config()), folder)
    return folder


def test_every_arm_gets_a_time_a_repeat_and_shared_code_is_timed_once(tiny_config, data):
    arms = {
        "fused": (),
        "reference": ("kernel=reference",),
        "plain": ("rollout=transformers",),
        "trl": ("trainer=trl",),
    }
    timings = time_arms({arm: tiny_config(*SMALL, *overrides) for arm, overrides in arms.items()}, data, repeats=2)
    for timing in timings.values():
        assert timing.error is None
        assert len(timing.rollout_seconds) == len(timing.update_seconds) == 2
        assert min(timing.rollout_seconds + timing.update_seconds) > 0
    assert timings["fused"].rollout_seconds == timings["reference"].rollout_seconds != timings["trl"].rollout_seconds
    assert timings["fused"].update_seconds == timings["plain"].update_seconds != timings["reference"].update_seconds


def test_updates_see_the_same_batches_and_weights(tiny_config, data, monkeypatch):
    seen = {DenseUpdate: [], PackedUpdate: []}
    backward = DenseUpdate.backward

    def spy(update, batch):
        seen[type(update)].append((batch.prompts, batch.completions, update.head.weight.sum().item()))
        return backward(update, batch)

    for kind in seen:
        monkeypatch.setattr(kind, "backward", spy)
    time_arms({name: tiny_config(*SMALL, f"update={name}") for name in ("dense", "packed")}, data, repeats=2)
    assert len(seen[DenseUpdate]) == 3  # one warm-up
    assert seen[DenseUpdate] == seen[PackedUpdate]
    assert len({weights for _, _, weights in seen[DenseUpdate]}) == 1


def test_an_arm_that_raises_does_not_stop_the_others(tiny_config, data, monkeypatch):
    monkeypatch.setattr(DenseUpdate, "hidden", lambda *_: 1 / 0)
    timings = time_arms({name: tiny_config(*SMALL, f"update={name}") for name in ("dense", "packed")}, data, repeats=2)
    assert "ZeroDivisionError" in timings["dense"].error
    assert timings["dense"].update_seconds == ()
    assert timings["packed"].error is None
    assert len(timings["packed"].update_seconds) == 2
