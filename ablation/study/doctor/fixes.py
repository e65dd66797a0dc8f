"""What to do about a failure, going by its words."""

from ablation.errors import OUT_OF_MEMORY

KILLED = "It was killed (SIGKILL)"
TIMED_OUT = "It did not finish"

_NETWORK = (
    "The ranks cannot reach each other. Name the right interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME (on "
    "Slurm, export them in hydra.launcher.setup), and run again with NCCL_DEBUG=INFO."
)
_BY_WORDS = {
    (OUT_OF_MEMORY,): "Lower update.token_budget, set update.checkpointing=true, spread the model with "
    "runtime.sharding=fsdp runtime.devices=N, or train an adapter with model.lora.rank=16.",
    (KILLED,): "The host probably ran out of memory. On Slurm, raise hydra.launcher.mem_gb.",
    ("The disk is full",): "Make room, or put the output folder on a larger disk.",
    ("KV cache", "cache blocks"): "vLLM has too little of the GPU. Raise rollout.memory_fraction.",
    ("Free memory on device",): "vLLM asks for more of the GPU than is free. Lower rollout.memory_fraction.",
    ("no kernel image", "driver", "CUDA error"): "Install a build of torch that suits this GPU and its driver.",
    ("C compiler", "Python.h"): "Triton builds its launcher with gcc and Python's headers. Install them, or use "
    "kernel=fused.",
    ("NCCL", "DistNetworkError", "DistStoreError", "Rendezvous", "gloo"): _NETWORK,
    ("Diverged",): "Lower optimizer.lr.",
}


def fix_for(cause: str, is_first_meeting: bool) -> str:
    """Empty if there is nothing to add to the cause, which for bad input has named its own fix."""
    if cause.startswith(TIMED_OUT):
        return _NETWORK if is_first_meeting else "If it is only slow, raise budget.watchdog_seconds."
    return next((fix for words, fix in _BY_WORDS.items() if any(word in cause for word in words)), "")
