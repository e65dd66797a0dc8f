import math
from types import SimpleNamespace

import pytest
import torch

from ablation.errors import Interrupted
from ablation.gate.results import describe
from ablation.gate.run import check_option
from ablation.records import STEPS, Problem
from ablation.storage.files import read_lines
from ablation.study.evaluate import evaluate
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.training.run import train

pytestmark = pytest.mark.system

PROBLEMS = [Problem(str(n), f"min({n}, 7) =", "7") for n in range(10, 20)]
SMALL = "decoding.max_tokens=4", "sampling.prompts_per_step=2", "sampling.group_size=4", "verifier=exact"


@pytest.fixture(scope="module")
def data(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    write_splits(prepare_splits(tiny_config(*SMALL)), folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        ("kernel=triton", "sampling=curriculum", "objective.beta=0.1", "objective.iterations=2"),
        ("model.lora.rank=2", "objective=rloo", "objective.beta=0.1", "rollout=transformers", "update=dense"),
        ("+rollout.fixed_step=false", "runtime.precision=fp32", "kernel=trl", "optimizer.max_grad_norm=1e-3"),
    ],
    ids=" ".join,
)
def test_a_run_trains_resumes_and_is_evaluated(load_tiny, data, tmp_path, settings):
    def run(folder, stop_after=math.inf):
        config, policy = load_tiny(*SMALL, "budget.steps=2", "reward.random=1", "optimizer.lr=1e-2", *settings)
        clock = SimpleNamespace(spent=lambda: 0.0, wall_seconds_left=lambda: math.inf)
        clock.stop_requested = lambda: len(read_lines(folder / STEPS)) >= stop_after
        train(config, policy, PROBLEMS, folder, clock)
        return config, policy

    config, alone = run(tmp_path / "alone")
    with pytest.raises(Interrupted):
        run(tmp_path / "resumed", stop_after=1)
    _, resumed = run(tmp_path / "resumed")
    assert resumed.device.type == "cuda"
    assert all(map(torch.equal, alone.model.parameters(), resumed.model.parameters()))
    assert all(step["grad_norm"] > 0 for step in read_lines(tmp_path / "resumed" / STEPS))
    assert len(evaluate(config, resumed, data, "held_out").items) == 8


@pytest.mark.parametrize("option", ["kernel=fused", "update=packed", "rollout=forked", "trainer=native"])
def test_the_gates_pass(gpu, tiny_config, data, tmp_path, option):
    group = option.partition("=")[0]
    result = check_option(
        group, tiny_config(*SMALL, option, "gate.precisions=[bf16]", "decoding.max_tokens=24"), data, tmp_path
    )
    assert result.passed, describe(option, result)
    assert gpu.launches and (group != "rollout" or gpu.replays)
