from itertools import count

import pytest

from ablation.bench.arms import HeadGoal, time_arms
from ablation.bench.head_claim import claim_of, is_known
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.training.dense import DenseUpdate
from ablation.training.packed import PackedUpdate
from ablation_kernels import FusedKernel

SMALL = ("sampling.prompts_per_step=2", "sampling.group_size=4", "optimizer.lr=0.1")
NO_HEADS = HeadGoal(0.95, 0.0)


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
    timings, _ = time_arms({arm: tiny_config(*SMALL, *overrides) for arm, overrides in arms.items()}, data, 2, NO_HEADS)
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
    time_arms({name: tiny_config(*SMALL, f"update={name}") for name in ("dense", "packed")}, data, 2, NO_HEADS)
    assert len(seen[DenseUpdate]) == 3  # one warm-up
    assert seen[DenseUpdate] == seen[PackedUpdate]
    assert len({weights for _, _, weights in seen[DenseUpdate]}) == 1


def test_an_arm_that_raises_does_not_stop_the_others(tiny_config, data, monkeypatch):
    monkeypatch.setattr(DenseUpdate, "hidden", lambda *_: 1 / 0)
    timings, _ = time_arms(
        {name: tiny_config(*SMALL, f"update={name}") for name in ("dense", "packed")}, data, 2, NO_HEADS
    )
    assert "ZeroDivisionError" in timings["dense"].error
    assert timings["dense"].update_seconds == ()
    assert timings["packed"].error is None
    assert len(timings["packed"].update_seconds) == 2


@pytest.fixture
def time_kernels(tiny_config, data, monkeypatch):
    """Times two kernels on a clock that only their heads move: `reference` by 1, and `fused` by the given costs."""
    clock, seen, head_backward = [0.0], {True: [], False: []}, PackedUpdate.head_backward
    monkeypatch.setattr("ablation.bench.measure.now", lambda _: clock[0])
    monkeypatch.setattr("ablation.bench.arms.monotonic", lambda: clock[0])

    def run(cost, seconds, *overrides):
        calls = count()

        def ticking(update, part, hidden, states):
            is_fused = isinstance(update.kernel, FusedKernel)
            clock[0] += cost(next(calls)) if is_fused else 1.0
            seen[is_fused].append(hidden.shape)
            return head_backward(update, part, hidden, states)

        monkeypatch.setattr(PackedUpdate, "head_backward", ticking)
        kernels = {name: tiny_config(*SMALL, f"kernel={name}", *overrides) for name in ("reference", "fused")}
        steps, heads = time_arms(kernels, data, 2, HeadGoal(0.95, seconds))
        assert list(heads) == ["fused"] and seen[True] == seen[False]
        return heads["fused"], claim_of(heads["fused"], steps["fused"], 0.95), seen[True]

    return run


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_head_is_timed_on_the_updates_own_shapes_until_its_ratio_is_known(time_kernels, beta):
    head, claim, shapes = time_kernels(
        lambda call: (0.4, 0.625)[call % 2], 1e6, "verifier=random", f"objective.beta={beta}"
    )
    assert 8 < len(head.seconds) < 400 and is_known(claim.head_cost) and claim.head_cost.mean == pytest.approx(0.5)
    assert set(shapes[3:]) == set(shapes[1:3])  # after a warm-up, the first two are the timed updates'


def test_timing_a_head_stops_at_its_cap(time_kernels):
    head, claim, _ = time_kernels(lambda call: (0.25, 1.0)[call % 2], 20, "verifier=random")
    assert 15 < sum(head.seconds + head.rival_seconds) <= 20 and not is_known(claim.head_cost)


def test_a_head_without_work_makes_no_claim(time_kernels):
    head, claim, _ = time_kernels(lambda _: 1.0, 20, "verifier=random", "verifier.random_reward=0")
    assert claim is None and "No timed batch had reward contrast" in head.error


def test_no_arm_copies_the_model_for_its_reference(tiny_config, data, monkeypatch):
    monkeypatch.setattr("ablation.model.policy.Policy.frozen_copy", lambda _: 1 / 0)
    arms = {name: tiny_config(*SMALL, f"update={name}", "objective.beta=0.1") for name in ("dense", "packed")}
    assert [timing.error for timing in time_arms(arms, data, 2, NO_HEADS)[0].values()] == [None, None]


@pytest.mark.parametrize(("has_room", "most_at_once"), [(True, 2), (False, 1)])
def test_engines_that_need_a_copy_of_the_model_run_one_by_one_if_there_is_no_room(
    tiny_config, data, monkeypatch, has_room, most_at_once
):
    alive, counts = set(), []

    def apart(factory, *arguments):
        alive.add(contender := factory(*arguments))
        counts.append(len(alive))
        contender.close = lambda: alive.remove(contender)
        return contender

    monkeypatch.setattr("ablation.bench.arms.Apart", apart)
    monkeypatch.setattr("ablation.config.RunConfig.vllm", property(lambda config: "max_rows" in config.rollout.options))
    monkeypatch.setattr("ablation.bench.arms._has_room", lambda *_: has_room)
    arms = {name: tiny_config(*SMALL, f"rollout={name}") for name in ("forked", "transformers")}
    timings, _ = time_arms(arms, data, 2, NO_HEADS)
    assert [len(timing.step_seconds) for timing in timings.values()] == [2, 2]
    assert max(counts) == most_at_once and not alive
