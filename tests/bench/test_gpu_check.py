import os
import subprocess
import sys
from pathlib import Path

import pytest

from ablation.bench import gpu_check
from ablation.cli.compose import compose_config
from ablation.config.defaults import shipped_config
from ablation.config.options import NativeOption

ROOT = Path(__file__).parents[2]
# What the reference GPU image lacks, or may lack. There the project is not installed either.
ABSENT = ["hydra", "omegaconf", "trl", "datasets", "rich", "psutil", "math_verify", "scipy", "vllm", "ablation.conf"]
ABSENT += ["pydantic", "pydantic_core", "chardet"]
SCRIPT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("ablation.bench.gpu_check", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
@pytest.mark.system
def test_it_runs_with_only_torch_triton_and_transformers(tmp_path):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "verifiers"))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-c", SCRIPT, "--small"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASS") == 7
    assert "bare products" in done.stdout and "times as fast" in done.stdout
    assert "speed / generate" in done.stdout


def test_its_config_is_the_one_that_hydra_composes():
    ours, composed = shipped_config({"kernel": "triton"}), compose_config(["kernel=triton"])
    for group in "kernel", "update", "rollout", "trainer", "objective", "optimizer", "sampling", "gate", "runtime":
        assert getattr(ours, group) == getattr(composed, group)


@pytest.mark.parametrize(
    ("forgotten", "failed"),
    [("torch.optim.AdamW.load_state_dict", "weights after a step"), (f"{NativeOption.target}.restore", "samples")],
)
def test_a_resume_that_forgets_something_fails(monkeypatch, tmp_path, capsys, forgotten, failed):
    monkeypatch.setattr(forgotten, lambda *_: None)
    monkeypatch.setattr(gpu_check, "prepare_process", lambda _: None)
    assert gpu_check.main(["--small", "--only", "steps", "--output", str(tmp_path)]) == 1
    assert f"resume, {failed}" in capsys.readouterr().out
