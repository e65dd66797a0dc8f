import os
from pathlib import Path

import pytest

LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29517",  # never opened: it keeps TRL from probing for a free port
}
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}


@pytest.fixture(scope="session")
def real_vllm():
    import torch

    os.environ.update(LOOPBACK_ONLY | ({} if torch.cuda.is_available() else ON_A_CPU))
    paths = str(Path(__file__).with_name("cpu_vllm")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    import vllm._custom_ops

    vllm._custom_ops._supports_onednn = False  # as `cpu_vllm` does for other processes


@pytest.fixture(scope="session")
def vllm_model(make_tiny_model):
    """Its heads are large enough for vLLM."""
    return make_tiny_model(hidden_size=64, head_dim=32, initializer_range=0.1)
