import pytest


@pytest.fixture(scope="session")
def pretend_device(tiny_model):
    import torch

    from .device import emulated, triton_launches

    if torch.backends.cuda.is_built():
        pytest.skip("The pretend device needs a CPU build of torch. With a GPU, run `make gpu-check`.")
    with emulated() as device, triton_launches() as device.triton_programs:
        yield device


@pytest.fixture(autouse=True)
def gpu(pretend_device):
    pretend_device.reset()
    return pretend_device


@pytest.fixture(autouse=True)
def no_cases_that_need_a_real_gpus_memory_or_speed(monkeypatch):
    monkeypatch.setattr("ablation.gate.kernel._MANY_CHUNKS", 4)
    monkeypatch.setattr("ablation.gate.kernel.huge_cases", tuple)
