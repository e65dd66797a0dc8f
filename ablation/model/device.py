"""The device that a process computes on: choosing it, timing it, and reading its peak memory."""

import ctypes
import mmap
import os
import platform
import resource
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ablation.config import RuntimeConfig
from ablation.errors import UsageError, require

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX, _MADV_HUGEPAGE = -1, -3, -4, -8, 14  # as in glibc
_NO_GPU = "This job is to run on a GPU, but torch cannot use one."
_OR_THE_CPU = "To use the CPU, start anew with runtime.device=cpu."


@dataclass
class _GpuPeak:
    earlier: int = 0  # bytes, from before torch's own record was last reset
    unmapped: int = 0  # that torch counts, and the device does not hold

    def read(self, device: torch.device) -> int:
        return max(self.earlier, torch.cuda.max_memory_allocated(device) - self.unmapped)


_gpu_peak = _GpuPeak()


def pick_device(runtime: RuntimeConfig) -> torch.device:
    if runtime.device == "cpu" or (runtime.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(f"{_NO_GPU} {_why_no_gpu()} {_OR_THE_CPU}")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    require(
        index < count,
        f"This run has more ranks on {platform.node()} than the {count} GPU(s) that torch sees there. Lower "
        "runtime.devices, or check CUDA_VISIBLE_DEVICES and the GPUs that the job asked for.",
    )
    return torch.device("cuda", index)


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build for the CPU: install one for CUDA."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{_first_line(error)} {_check_the_driver()}"
    return _check_the_driver()


def _start_gpu(device: torch.device) -> None:
    """torch also lists a GPU that is taken, or that it has no kernels for."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise UsageError(f"{_NO_GPU} {_first_line(error)} {_check_the_driver()} {_OR_THE_CPU}") from error


def _check_the_driver() -> str:
    return (
        f"Run nvidia-smi on {platform.node()}: the GPU must be free, and it and its driver must support CUDA "
        f"{torch.version.cuda}, which torch {torch.__version__} was built for."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


def pick_precision(runtime: RuntimeConfig, device: torch.device) -> torch.dtype:
    if runtime.precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[runtime.precision]
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def prepare_process(runtime: RuntimeConfig) -> None:
    """Set what is process-wide. Every arm gets the same, so none gains by it."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    device = pick_device(runtime)
    if device.type == "cuda":
        _start_gpu(device)
        # cuDNN's attention builds a plan for every new shape, and nearly every decoding step and pack has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif platform.libc_ver()[0] == "glibc":
        (_return_freed_memory if runtime.is_sharded else _avoid_page_faults)()


def _return_freed_memory() -> None:
    """Gathered layers come and go all the time. In a heap, their holes would outgrow all that sharding saves."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


@cache
def _avoid_page_faults() -> None:
    """By default each large tensor is mapped afresh, and faulting its pages in costs more than filling them."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)  # or the threads that load the weights would put them in heaps of their own
    # Grow the heap once, untouched, and ask for huge pages there. It takes no memory until a tensor uses it.
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    libc.valloc.restype = ctypes.c_void_p
    if address := libc.valloc(size):
        libc.madvise(ctypes.c_void_p(address), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def now(device: torch.device) -> float:
    """A clock reading taken once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def note_unmapped(device: torch.device, size: int) -> None:
    """From now on, so many bytes of torch's tensors take no memory on the GPU: those of an engine that sleeps."""
    if device.type == "cuda":
        _gpu_peak.earlier, _gpu_peak.unmapped = _gpu_peak.read(device), size
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mb(device: torch.device) -> float:
    """The most that this process has held, in MiB: tensors on a GPU, resident memory on the CPU."""
    if device.type == "cuda":
        return _gpu_peak.read(device) / 2**20
    if sys.platform == "linux":
        # Unlike `ru_maxrss`, this starts afresh in a new program, and does not inherit the launcher's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
