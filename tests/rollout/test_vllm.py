"""The tests marked `vllm` need a real vLLM, and are run by `make test-vllm`."""

import os
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from ablation.bench.arms import time_arms
from ablation.files import read_json, read_lines
from ablation.gate.run import check_option
from ablation.gate.stock import restored_weights
from ablation.model.policy import Policy, load_policy
from ablation.rollout.engine import build_rollout
from ablation.rollout.vllm import VllmRollout, merged_weights, rounding_error
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.store import read_train
from ablation.training.run import train

LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29517",  # never opened: it keeps TRL from probing for a free port
}
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
UNLIMITED = SimpleNamespace(spent=lambda: 0.0, wall_seconds_left=lambda: 1e6, stop_requested=lambda: False)
LEARNS = ("verifier=random", "optimizer.lr=0.003", "sampling.prompts_per_step=2", "budget.steps=4")


def test_merged_lora_weights_give_the_policys_logits(tiny_config):
    config = tiny_config("model.lora.rank=2")
    policy, plain = load_policy(config.model, config.runtime), load_policy(tiny_config().model, config.runtime)
    tokens = torch.arange(3, 9)[None]
    with restored_weights(policy) as shake, torch.no_grad():
        shake(0.5)
        expected = policy.model(input_ids=tokens).logits
        assert not torch.allclose(plain.model(input_ids=tokens).logits, expected, atol=1e-2)
        merged = dict(merged_weights(policy))
        assert merged.keys() == plain.trainable().keys()
        plain.model.load_state_dict(merged, strict=False)
        assert torch.allclose(plain.model(input_ids=tokens).logits, expected, atol=1e-4)
        assert torch.equal(policy.model(input_ids=tokens).logits, expected)


def test_the_trainers_own_error_follows_its_precision(tiny_config):
    config = tiny_config()
    policy = load_policy(config.model, config.runtime)
    assert 1e-8 < rounding_error(policy, 1.0) < 1e-5
    assert 1e-3 < rounding_error(Policy(policy.model, precision=torch.bfloat16), 1.0) < 1e-1
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.float32}


@pytest.fixture(scope="module")
def real_vllm():
    os.environ.update(LOOPBACK_ONLY | ({} if torch.cuda.is_available() else ON_A_CPU))
    import vllm._custom_ops

    # A CPU build packs weights for oneDNN and drops the originals, which a sync writes to.
    vllm._custom_ops._supports_onednn = False


@pytest.fixture
def configure(real_vllm, tiny_config, make_tiny_model, tmp_path):
    """Composes a config for a model whose heads are large enough for vLLM, and freezes its data in `tmp_path`."""
    model = make_tiny_model(hidden_size=64, head_dim=32, initializer_range=0.1)
    common = (f"model.name={model}", "rollout=vllm", "rollout.eager=true", "decoding.max_prompt_tokens=64")
    write_splits(prepare_splits(tiny_config(*common)), tmp_path)
    return lambda *overrides: tiny_config(*common, "decoding.stop=[a,b,c,d,e,f]", "runtime.precision=fp32", *overrides)


def run(config, folder):
    policy = load_policy(config.model, config.runtime, config.seed)
    train(config, policy, read_train(folder), folder, UNLIMITED)
    return read_lines(folder / "steps.jsonl")


@pytest.mark.vllm
@pytest.mark.parametrize(
    "overrides",
    [
        ("decoding.temperature=0.6", "objective.importance_cap=2"),
        ("rollout.sleep=false", "model.lora.rank=2", "decoding.top_p=0.8"),
        ("runtime.precision=bf16",),
    ],
)
def test_a_run_trains_and_its_engine_follows_the_weights(configure, tmp_path, overrides):
    config = configure(*LEARNS, *overrides)
    steps = run(config, tmp_path)
    print([step["logprob_gap"] for step in steps])
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    assert all(step["grad_norm"] > 0 for step in steps)
    assert all(step["logprob_gap"] < (0.05 if "runtime.precision=bf16" in overrides else 1e-4) for step in steps)


@pytest.mark.vllm
def test_a_run_without_weight_sync_stops_at_its_second_step(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(VllmRollout, "sync_weights", lambda engine: None)
    with pytest.raises(RuntimeError, match="past the bound"):
        run(configure(*LEARNS, "rollout.sleep=false"), tmp_path)
    assert len(read_lines(tmp_path / "steps.jsonl")) == 1


@pytest.mark.vllm
@pytest.mark.parametrize("sleep", [True, False])
def test_the_gate_passes(configure, tmp_path, sleep):
    result = check_option("rollout", configure(f"rollout.sleep={sleep}"), tmp_path, tmp_path / "gate")
    print(*result.checks, sep="\n")
    assert result.passed


@pytest.mark.vllm
@pytest.mark.parametrize("missing", ["sync_weights", "reset_prefix_cache"])
def test_the_gate_fails_stale_weights_and_a_stale_prefix_cache(configure, tmp_path, monkeypatch, missing):
    import vllm

    monkeypatch.setattr(VllmRollout if missing == "sync_weights" else vllm.LLM, missing, lambda _: True)
    # vLLM caches whole blocks only, so the prompts have to be longer than one.
    config = configure("rollout.sleep=false", "decoding.max_prompt_tokens=256", "gate.prompt_tokens=200")
    if missing == "reset_prefix_cache":
        long = [(problem, (0, *range(3, 40)) * 5) for problem in read_train(tmp_path)[:2]]
        monkeypatch.setattr("ablation.gate.run.short_prompts", lambda *_: long)
    result = check_option("rollout", config, tmp_path, tmp_path / "gate")
    print(*result.checks, sep="\n")
    assert {(check.case, check.tensor) for check in result.checks if not check.passed} == {
        ("after the weights change", "log-probs")
    }


@pytest.mark.vllm
def test_seeds_decide_the_samples(configure):
    config = configure()
    with closing(build_rollout(config, load_policy(config.model, config.runtime))) as engine:
        first, again, other = (
            [[row.tokens for row in group] for group in engine.sample([(0, 5, 6)] * 2, 8, seed)] for seed in (1, 1, 2)
        )
    assert first == again != other
    assert first[0] != first[1]
    assert len(set(first[0])) > 1


@pytest.mark.vllm
def test_trl_trains_with_the_same_engine(configure, tmp_path, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # TRL sets them for good
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    steps = run(configure(*LEARNS, "trainer=trl", "seed=7"), tmp_path)
    print([step["logprob_gap"] for step in steps])
    assert len(steps) == 4
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4 for step in steps)
    engine = read_json(tmp_path / "trl.json")["engine"]
    assert (engine["seed"], engine["dtype"]) == (7, "float32")


WITHOUT_ONEDNN = """
from ablation.bench.arms import _load_contender

def load(*arguments):
    import vllm._custom_ops

    vllm._custom_ops._supports_onednn = False
    return _load_contender(*arguments)
"""


@pytest.mark.vllm
def test_two_arms_with_an_engine_each_can_be_timed(configure, tmp_path, monkeypatch):
    # Each engine gets a new process, which needs the set-up of `real_vllm` too.
    (tmp_path / "without_onednn.py").write_text(WITHOUT_ONEDNN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("ablation.bench.arms._load_contender", import_module("without_onednn").load)
    arms = {name: configure("sampling.prompts_per_step=2", f"trainer={name}") for name in ("native", "trl")}
    for timing in time_arms(arms, tmp_path, repeats=2).values():
        assert timing.error is None, timing.error
        assert len(timing.rollout_seconds) == len(timing.update_seconds) == 2
