from dataclasses import replace

import pytest

from ablation.cli.compose import compose_config
from ablation.config.support import check_supported
from ablation.errors import UsageError


def with_vllm(monkeypatch, installed):
    monkeypatch.setattr("ablation.config.options.find_spec", lambda name: installed or None)


def test_vllm_that_is_not_installed_is_refused_with_the_install_command(monkeypatch):
    with_vllm(monkeypatch, False)
    check_supported(compose_config([]))
    with pytest.raises(UsageError, match=r"pip install 'grpo-ablation\[vllm\]'"):
        check_supported(compose_config(["rollout=vllm"]))


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer=trl objective=dapo objective.beta=0.1 trainer.micro_batch=16 runtime.devices=2",
        "trainer=trl rollout=vllm objective.importance_cap=2",
        "rollout=vllm decoding.top_p=0.8 rollout.gap_factor=null",
        "rollout=vllm decoding.temperature=0.6",
        "trainer=trl decoding.top_k=5",
    ],
)
def test_what_can_run_passes(monkeypatch, overrides):
    with_vllm(monkeypatch, True)
    assert check_supported(compose_config(overrides.split())) is None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("trainer=trl sampling=curriculum", "no sampling=curriculum"),
        ("trainer=trl sampling=refill", "no sampling=refill"),
        ("trainer=trl objective.importance_cap=2", "only with rollout=vllm"),
        ("trainer=trl rollout=vllm objective.importance_cap=2 decoding.top_k=5", "renormalises"),
        ("trainer=trl rollout=vllm decoding.top_k=5", "would go unnoticed"),
        ("trainer=trl rollout=vllm decoding.top_p=0.9", "would go unnoticed"),
        ("trainer=trl objective=rloo", "has no objective.leave_one_out"),
        ("trainer=trl objective=cispo objective.reduction=completion", "CISPO has objective.reduction=token"),
        ("trainer=trl objective.minibatches=8 runtime.devices=2", "times objective.minibatches"),
        ("rollout=vllm sampling.temperature=0.001", "below a temperature"),
        ("trainer=trl runtime.devices=3", "multiple of the 3 devices"),
        ("trainer=trl trainer.micro_batch=7", "divides a device's 64 rows"),
        ("trainer=trl trainer.micro_batch=0", "divides a device's 64 rows"),
        ("trainer=trl trainer.micro_batch=many", "whole number"),
        ("rollout=vllm decoding.temperature=0.6 decoding.top_p=0.8", "cannot be checked"),
        ("rollout=vllm decoding.temperature=0.001", "below a temperature"),
        ("rollout=vllm rollout.memory_fraction=30", "between 0 and 1"),
        ("rollout=vllm rollout.gap_factor=0", "above 0"),
        ("rollout=vllm +rollout.slep=true", "sleep"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(monkeypatch, overrides, cause):
    with_vllm(monkeypatch, True)
    with pytest.raises(UsageError, match=cause):
        check_supported(compose_config(overrides.split()))


@pytest.mark.parametrize("group", ["objective", "kernel", "update", "rollout"])
def test_trl_never_ignores_a_users_own_class(group):
    config = compose_config(["trainer=trl"])
    own = replace(getattr(config, group), target="mine.Mine", name="mine")
    with pytest.raises(UsageError, match=f"{group}=mine"):
        check_supported(replace(config, **{group: own}))
