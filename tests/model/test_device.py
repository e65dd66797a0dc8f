"""torch's answers about a GPU are made up here, since no machine can give all of them."""

import platform
import subprocess
import sys

import pytest
import torch

from ablation.config import RuntimeConfig
from ablation.errors import UsageError
from ablation.model import device
from ablation.model.device import note_unmapped, peak_memory_mb, prepare_process

GPU = torch.device("cuda", 0)


def failing(message):
    def fail(*_):
        raise RuntimeError(f"{message}\nFor debugging, consider many things.")

    return fail


@pytest.mark.parametrize(
    ("answers", "variables", "cause"),
    [
        ({"is_built": False}, {}, "is a build for the CPU"),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ({}, {}, "The driver is too old. Run nvidia-smi"),
        ({"is_available": True}, {"LOCAL_RANK": "1"}, "than the 1 GPU"),
        ({"is_available": True}, {}, "busy or unavailable. Run nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use_fails_at_once_with_the_cause(monkeypatch, answers, variables, cause):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: answers.get("is_built", True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: answers.get("is_available", False))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", failing("The driver is too old"))
    monkeypatch.setattr(torch.cuda, "set_device", failing("CUDA error: busy or unavailable"))
    with pytest.raises(UsageError, match=cause):
        prepare_process(RuntimeConfig(device="cuda"))


def test_the_peak_leaves_out_what_is_asleep(monkeypatch):
    counted = {"now": 0, "peak": 0}

    def hold(megabytes):
        counted["now"] += megabytes * 2**20
        counted["peak"] = max(counted.values())

    monkeypatch.setattr(device, "_gpu_peak", device._GpuPeak())
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: counted["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: counted.update(peak=counted["now"]))
    hold(20 + 24)  # the trainer and the engine
    for activations, peak in ((10, 44), (30, 50), (5, 50)):
        note_unmapped(GPU, 24 * 2**20)
        hold(activations)
        hold(-activations)
        assert peak_memory_mb(GPU) == peak
        note_unmapped(GPU, 0)
        assert peak_memory_mb(GPU) == peak


GATHER_AND_FREE = """
import sys, torch
from ablation.config import RuntimeConfig
from ablation.model.device import prepare_process

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

prepare_process(RuntimeConfig(device="cpu", devices=2, sharding=sys.argv[1]))
before = resident_pages()
layers = [torch.ones(2**21) for _ in range(32)]
held = resident_pages() - before
del layers[:-1]
print((resident_pages() - before) / held)
"""


@pytest.mark.system
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is set.")
@pytest.mark.parametrize(("sharding", "keeps"), [("fsdp", False), ("none", True)])
def test_only_a_sharded_process_returns_the_memory_that_it_frees(sharding, keeps):
    still_held = float(subprocess.check_output([sys.executable, "-c", GATHER_AND_FREE, sharding]))
    assert (still_held > 0.5) == keeps
