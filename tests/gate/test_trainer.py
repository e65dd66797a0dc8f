"""Parameter gradients of our updates against the installed GRPOTrainer's, and the gate that checks the same."""

from dataclasses import replace
from random import Random

import pytest
import torch

from ablation.gate.run import check_option
from ablation.gate.trainer import check_trainer, gradient_error, gradients, move_size
from ablation.model.policy import load_policy
from ablation.records import Completion, Group, Problem
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.training.trl_arm import settings as trl_settings

EOS = 1
REWARDS = [(1.0, 0.0, 0.0, 1.0), (0.0, 0.0, 0.0, 0.0), (0.25, 1.0, 0.5, 0.0)]


def fixed_groups():
    """Prompts of three lengths; completions that share prefixes, stop at once, or are cut off."""
    random = Random(0)

    def tokens(count):
        return tuple(random.randrange(3, 40) for _ in range(count))

    groups = []
    for length, rewards in zip((3, 9, 6), REWARDS, strict=True):
        shared = tokens(2)
        rows = [(EOS,), (*shared, EOS), (*shared, *tokens(2), EOS), tokens(6)]
        completions = tuple(Completion(row, truncated=row[-1] != EOS) for row in rows)
        groups.append(Group(Problem("", "", ""), (0, *tokens(length)), completions, rewards))
    return groups


def errors_against_trl(tiny_config, *overrides):
    config = tiny_config(*overrides)
    policy, groups = load_policy(config.model, config.runtime), fixed_groups()
    move = move_size(config, policy, groups)
    stock = gradients(tiny_config(*overrides, "trainer=trl"), policy, groups, move)
    dense = replace(config.update, target="ablation.training.dense.DenseUpdate", options={})
    assert config.update.name == "packed"
    return [
        gradient_error(ours, theirs)
        for update in (dense, config.update)
        for ours, theirs in zip(gradients(replace(config, update=update), policy, groups, move), stock, strict=True)
    ]


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("objective", ["grpo", "dr_grpo", "dapo"])
def test_dense_and_packed_gradients_are_trls_on_and_off_policy(tiny_config, objective, beta):
    errors = errors_against_trl(tiny_config, f"objective={objective}", f"objective.beta={beta}")
    print(f"worst relative error: {max(errors):.1e}")
    assert len(errors) == 4
    assert all(error <= 1e-4 for error in errors)


@pytest.mark.parametrize(
    "overrides",
    [
        ("objective=dapo", "objective.mask_truncated=true", "decoding.temperature=0.6", "objective.beta=0.1"),
        ("model.lora.rank=2", "objective.beta=0.1", "update.checkpointing=true", "objective.std_scaling=false"),
    ],
)
def test_other_keys_mean_the_same_to_trl(tiny_config, overrides):
    assert all(error <= 1e-4 for error in errors_against_trl(tiny_config, *overrides))


def test_trl_trains_without_the_checkpoints_dropout(tiny_config, make_tiny_model):
    model = make_tiny_model(attention_dropout=0.5)
    assert all(error <= 1e-4 for error in errors_against_trl(tiny_config, f"model.name={model}"))


def gate(tiny_config, *overrides, groups=None):
    config = tiny_config("trainer=trl", *overrides)
    policy = load_policy(config.model, config.runtime)
    before = {name: weight.clone() for name, weight in policy.trainable().items()}
    checks = check_trainer(config, policy, groups or fixed_groups())
    assert all(torch.equal(weight, before[name]) and weight.grad is None for name, weight in policy.trainable().items())
    return {check.case: check for check in checks}


@pytest.mark.parametrize("mask_truncated", [False, True])
def test_gate_passes_trl_on_a_captured_batch(tiny_config, tmp_path, mask_truncated):
    config = tiny_config("trainer=trl", f"objective.mask_truncated={mask_truncated}")
    write_splits(prepare_splits(config), tmp_path)
    result = check_option("trainer", config, tmp_path, tmp_path / "gate")
    assert [(check.passed, check.bound) for check in result.checks] == [(True, 1e-4)] * 5


@pytest.mark.parametrize("objective", ["gspo", "cispo"])
def test_the_trl_arm_follows_minibatches_and_the_entropy_bonus_over_several_micro_batches(tiny_config, objective):
    settings = (
        "objective.minibatches=2",
        "objective.entropy_bonus=0.3",
        "trainer.micro_batch=2",
        "sampling.temperature=0.7",
    )
    checks = gate(tiny_config, f"objective={objective}", *settings, groups=fixed_groups()[::2])
    assert [check.passed for check in checks.values()] == [True, True]


def test_the_bound_allows_for_the_models_own_rounding_and_no_more(tiny_config):
    for check in gate(tiny_config, "gate.model_floor=1e-9").values():
        assert check.passed and check.error > 1e-9 and check.bound < 1e-5


def test_two_zero_gradients_are_no_agreement(tiny_config):
    checks = gate(tiny_config, groups=[replace(group, rewards=(0.0,) * 4) for group in fixed_groups()])
    assert [check.passed for check in checks.values()] == [False, False]


@pytest.mark.parametrize(
    ("fault", "on_policy_passes"),
    [({"loss_type": "dapo"}, False), ({"beta": 0.05}, False), ({"epsilon": 0.5}, True), ({"epsilon_high": 1.0}, True)],
)
def test_gate_fails_a_trl_with_another_objective(tiny_config, monkeypatch, fault, on_policy_passes):
    right = trl_settings._objective
    monkeypatch.setattr(trl_settings, "_objective", lambda config: right(config) | fault)
    checks = gate(tiny_config, "objective.beta=0.1", "objective.epsilon_high=0.2")
    assert checks["on policy"].passed == on_policy_passes
    assert not checks["off policy"].passed
