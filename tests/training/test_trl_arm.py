import json
import math
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import trl

from ablation.errors import Diverged, Interrupted
from ablation.gate.reference import stock_distributions
from ablation.gate.samples import support
from ablation.model.policy import load_policy
from ablation.records import Problem
from ablation.storage.files import read_json, read_lines
from ablation.training.progress import Progress
from ablation.training.run import train
from ablation.training.trainer import build_optimizer, build_trainer
from ablation.training.trl_arm.settings import grpo_settings, micro_batch_rows
from ablation.training.trl_arm.stock import TimedGRPOTrainer
from ablation.training.trl_arm.trainer import TrlLoop

PROBLEMS = [Problem(str(index), f"min({index}, {index * 7}) =", "1") for index in range(7)]
SMALL = ("sampling.prompts_per_step=3", "sampling.group_size=4", "optimizer.lr=0.01", "decoding.stop=[a,b,c,d,e,f]")
LEARNS = (*SMALL, "verifier=random", "trainer=trl")


class Clock:
    def __init__(self, stop_after=math.inf):
        self.stop_after = stop_after

    def spent(self):
        return 0.0

    def wall_seconds_left(self):
        return 1e6

    def stop_requested(self):
        self.stop_after -= 1
        return self.stop_after < 0


@pytest.fixture
def steps(monkeypatch):
    """What each step reported."""
    seen, record = [], Progress.record
    monkeypatch.setattr(Progress, "record", lambda progress, work: (seen.append(work), record(progress, work)))
    return seen


def run(config, folder, clock=None):
    policy = load_policy(config.model, config.runtime, config.seed)
    train(config, policy, PROBLEMS, folder, clock or Clock())
    return policy


def weights(policy):
    return torch.cat([weight.flatten() for weight in policy.trainable().values()])


def test_trl_gets_the_native_loops_prompts_and_stop_tokens(tiny_config, tmp_path, steps):
    config = tiny_config(*LEARNS, "budget.steps=3")
    stops = run(config, tmp_path / "trl").stop_tokens(config.decoding)
    run(tiny_config(*SMALL, "budget.steps=3"), tmp_path / "native")
    prompts = [[(group.problem, group.prompt) for group in step.groups] for step in steps]
    assert prompts[:3] == prompts[3:]
    rows = [row for step in steps[:3] for group in step.groups for row in group.completions]
    assert len(rows) == 3 * 3 * 4
    assert {row.truncated for row in rows} == {True, False}
    for row in rows:
        assert not stops & set(row.tokens[:-1])
        assert len(row.tokens) == 6 if row.truncated else row.tokens[-1] in stops


@pytest.mark.parametrize("masked", [False, True])
def test_trl_trains_on_a_stop_string_and_on_nothing_after_it(
    tiny_config, make_tagged_model, check_stops, tmp_path, steps, monkeypatch, masked
):
    trained, loss = [], TimedGRPOTrainer._compute_loss

    def noting(trainer, model, inputs):
        rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
        trained.extend((tuple(ids[mask].tolist()), int(inputs["num_items_in_batch"])) for ids, mask in rows)
        return loss(trainer, model, inputs)

    monkeypatch.setattr(TimedGRPOTrainer, "_compute_loss", noting)
    tags = f"model.name={make_tagged_model()}", "decoding.stop=['</answer>']", "sampling.group_size=200"
    config = tiny_config(*LEARNS, *tags, "budget.steps=1", "objective=dapo", f"objective.mask_truncated={masked}")
    policy = run(config, tmp_path)
    rows = [row for group in steps[0].groups for row in group.completions]
    assert {2, 6} <= {len(row.tokens) for row in check_stops(policy, rows, 6)}
    expected = [() if masked and row.truncated else row.tokens for row in rows]
    assert sorted(trained) == sorted((tokens, sum(map(len, expected))) for tokens in expected)
    assert steps[0].grad_norm > 0 and steps[0].logprob_gap < 1e-4


def test_a_run_records_its_phases_and_settings_and_leaves_the_model_stock(tiny_config, tmp_path, capsys):
    config = tiny_config(*LEARNS, "budget.steps=2", "objective=dr_grpo", "objective.iterations=2")
    policy = run(config, tmp_path)
    lines = read_lines(tmp_path / "steps.jsonl")
    assert [line["step"] for line in lines] == [1, 2]
    for line in lines:
        phases = [line[f"{phase}_seconds"] for phase in ("rollout", "verify", "update")]
        assert min(phases) > 0
        assert sum(phases) <= line["step_seconds"]
        assert line["grad_norm"] > 0
    record = read_json(tmp_path / "trl.json")
    assert record["trl_version"] == trl.__version__
    assert (record["settings"]["loss_type"], record["settings"]["scale_rewards"]) == ("dr_grpo", "none")
    assert record["optimizer"]["lr"] == 0.01
    base = load_policy(config.model, config.runtime)
    assert policy.version == 4
    assert not torch.equal(weights(policy), weights(base))
    assert not policy.model.training
    assert "forward" not in vars(policy.model)
    assert policy.model.generation_config.to_dict() == base.model.generation_config.to_dict()
    assert capsys.readouterr().out == ""


def test_a_resumed_run_ends_where_an_unbroken_one_does(tiny_config, tmp_path):
    config = tiny_config(*LEARNS, "budget.steps=4", "objective.beta=0.1", "objective.iterations=2")
    unbroken = run(config, tmp_path / "unbroken")
    with pytest.raises(Interrupted):
        run(config, tmp_path / "broken", Clock(stop_after=2))
    assert len(read_lines(tmp_path / "broken" / "steps.jsonl")) == 2
    assert torch.equal(weights(run(config, tmp_path / "broken")), weights(unbroken))
    assert not torch.equal(weights(run(replace(config, seed=1), tmp_path / "other")), weights(unbroken))


def test_the_runs_decoding_wins_over_the_checkpoints(tiny_config, make_tiny_model, tmp_path, steps):
    folder = make_tiny_model(num_hidden_layers=1)
    own = tmp_path / "model"
    own.mkdir()
    for file in folder.iterdir():
        (own / file.name).write_bytes(file.read_bytes())
    defaults = {"do_sample": True, "top_k": 1, "min_p": 1.0, "min_new_tokens": 6, "eos_token_id": 1}
    (own / "generation_config.json").write_text(json.dumps(defaults))
    run(tiny_config(*LEARNS, "budget.steps=1", f"model.name={own}"), tmp_path)
    assert all(len(set(group.completions)) > 1 for group in steps[0].groups)
    assert any(len(row.tokens) < 6 for group in steps[0].groups for row in group.completions)


def test_a_gradient_that_is_not_finite_is_a_divergence(tiny_config, tmp_path):
    config = tiny_config(*LEARNS, "budget.steps=2")
    policy = load_policy(config.model, config.runtime)
    policy.model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(Diverged):
        train(config, policy, PROBLEMS, tmp_path, Clock())


@pytest.mark.parametrize(("budget", "rows"), [(10, 1), (100, 4), (130, 6), (10_000, 12)])
def test_the_micro_batch_divides_the_step_and_fits_the_budget(tiny_config, budget, rows):
    config = tiny_config(*LEARNS, f"update.token_budget={budget}")
    assert micro_batch_rows(config, torch.device("cpu"), prompt_tokens=14) == rows


def test_trl_samples_the_configured_distribution(tiny_config):
    decoding = ("decoding.max_tokens=1", "decoding.temperature=0.6", "decoding.top_k=12", "decoding.top_p=0.9")
    config = tiny_config("trainer=trl", "sampling.group_size=1000", "sampling.prompts_per_step=1", *decoding)
    policy, prompt = load_policy(config.model, config.runtime), (0, 5, 9)
    loop = TrlLoop(config, policy, build_optimizer(config.optimizer, policy), len(prompt))
    _, (group,) = loop.stock.sample([prompt], seed=0)
    loop.close()
    with torch.no_grad():
        logprobs = stock_distributions(policy, [(prompt, (0,))], 0.6)
    exact = logprobs.where(support(logprobs, config.decoding, slack=1e-6).surely, -math.inf).softmax(-1)[0]
    observed = torch.tensor([row.tokens[0] for row in group]).bincount(minlength=len(exact)) / len(group)
    assert 1 < (exact > 0).sum() < 12
    assert ((observed - exact).abs() <= 4 * (exact * (1 - exact) / len(group)).sqrt()).all()


TWO_RANKS = """
import os, pickle, sys, types
from pathlib import Path
from ablation.model.policy import load_policy
from ablation.training.progress import Progress
from ablation.training.run import train

folder = Path(sys.argv[1])
config, problems = pickle.loads((folder / "input.pickle").read_bytes())
policy, steps, record = load_policy(config.model, config.runtime), [], Progress.record
Progress.record = lambda progress, work: (steps.append(work), record(progress, work))
clock = types.SimpleNamespace(spent=lambda: 0.0, wall_seconds_left=lambda: 1e6, stop_requested=lambda: False)
train(config, policy, problems, folder, clock)
weights = [weight.tolist() for weight in policy.trainable().values()]
(folder / f"rank{os.environ['RANK']}.pickle").write_bytes(pickle.dumps((steps, weights)))
"""


@pytest.mark.long
def test_two_ranks_take_the_step_that_one_would(tiny_config, tmp_path, monkeypatch):
    settings = ("verifier=random", "decoding.stop=[a,b,c,d,e,f]", "objective=dapo", "sampling.prompts_per_step=2")
    settings += ("objective.entropy_bonus=0.1",)
    config = tiny_config(*settings, "trainer=trl", "budget.steps=2", "runtime.devices=2", "runtime.device=cpu")
    (tmp_path / "input.pickle").write_bytes(pickle.dumps((config, PROBLEMS)))
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "--rdzv-endpoint=127.0.0.1:0", tmp_path / "ranks.py", tmp_path]
    subprocess.run(command, check=True, timeout=240, cwd=tmp_path)

    (steps, first), (_, second) = (pickle.loads((tmp_path / f"rank{rank}.pickle").read_bytes()) for rank in (0, 1))
    assert first == second
    assert len(read_lines(tmp_path / "steps.jsonl")) == 2
    alone = tiny_config(*settings, "runtime.device=cpu")
    native = build_trainer(alone, load_policy(alone.model, alone.runtime), PROBLEMS)
    for step in steps:
        assert [group.problem for group in step.groups] == native.sampler.draw(2)
        assert 0 < step.grad_norm == pytest.approx(native.learn(step.groups).grad_norm, rel=1e-3)
    native.close()


def test_trl_is_given_cispos_own_cap_and_not_the_clip(load_tiny):
    config, policy = load_tiny("trainer=trl", "objective=dapo", "objective.surrogate=cispo")
    assert grpo_settings(config, policy, prompt_tokens=8)["epsilon_high"] == 5


@pytest.mark.parametrize("minibatches", [1, 3])
def test_the_entropy_is_the_sampling_policys_over_all_tokens_or_absent(load_tiny, tmp_path, steps, minibatches):
    config, policy = load_tiny(
        *LEARNS, "budget.steps=1", "trainer.micro_batch=2", f"objective.minibatches={minibatches}"
    )
    run(config, tmp_path)
    rows = [(group.prompt, row.tokens) for group in steps[0].groups for row in group.completions]
    exact = torch.special.entr(stock_distributions(policy, rows, 1.0, torch.float32).exp()).sum(-1).mean().item()
    assert steps[0].entropy == (pytest.approx(exact, abs=1e-5) if minibatches == 1 else None)
