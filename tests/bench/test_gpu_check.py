import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What the reference GPU image lacks, or may lack. There the project is not installed either.
ABSENT = ["hydra", "omegaconf", "trl", "datasets", "rich", "psutil", "math_verify", "scipy", "vllm", "ablation.conf"]
SCRIPT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("ablation.bench.gpu_check", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")
@pytest.mark.processes
def test_it_runs_with_only_torch_triton_and_transformers(tmp_path):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "verifiers"))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-c", SCRIPT, "--small"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASS") == 5
    assert "bare products" in done.stdout and "times as fast" in done.stdout
