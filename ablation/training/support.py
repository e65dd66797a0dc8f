"""Which combinations of options can run, decided at planning and without torch."""

from dataclasses import replace
from importlib.util import find_spec

from ablation.config import Component, RunConfig
from ablation.errors import require
from ablation.rollout.vllm_limits import VllmOptions, logprobs_mode

NATIVE_TRAINER = "ablation.training.native.NativeTrainer"
TRL_TRAINER = "ablation.training.trl_trainer.TrlTrainer"
VLLM_ROLLOUT = "ablation.rollout.vllm.VllmRollout"
DENSE_UPDATE = "ablation.training.dense.DenseUpdate"
PACKED_UPDATE = "ablation.training.packed.PackedUpdate"
FORKED_ROLLOUT = "ablation.rollout.forked.ForkedRollout"
STOCK_OBJECTIVE = "ablation.objective.Objective"
UNIFORM_SAMPLER = "ablation.sampling.uniform.UniformSampler"
PLAIN_ROLLOUT = Component(target="ablation.rollout.generate.TransformersRollout", name="transformers")
_TRACKER_PACKAGES = {
    "ablation.training.trackers.TensorBoard": "tensorboard",
    "ablation.training.trackers.WeightsAndBiases": "wandb",
}


def uses_trl(config: RunConfig) -> bool:
    return config.trainer.target == TRL_TRAINER


def uses_vllm(config: RunConfig) -> bool:
    return config.rollout.target == VLLM_ROLLOUT


def has_exact_engine(config: RunConfig) -> bool:
    """Whether its engine runs the trainer's own modules, so that the two differ by rounding alone."""
    return config.rollout.target in (FORKED_ROLLOUT, PLAIN_ROLLOUT.target)


def as_run(config: RunConfig) -> RunConfig:
    """`config` for comparing and describing arms: the options that TRL replaces with its own say so."""
    if not uses_trl(config):
        return config
    own = Component(target=TRL_TRAINER, name="TRL's own")
    update = replace(config.update, target=own.target, name=own.name, import_path=None, options={})
    return replace(config, kernel=own, update=update, rollout=config.rollout if uses_vllm(config) else own)


def runs_interpreted(config: RunConfig, device: str) -> bool:
    """Whether the shipped Triton kernel would run in the interpreter. For a user's kernel, only the gate can tell."""
    return device == "cpu" and not uses_trl(config) and config.kernel.target.endswith(".TritonKernel")


def check_supported(config: RunConfig) -> None:
    """Raise UsageError if this installation cannot run `config` as it is written."""
    tracker = _TRACKER_PACKAGES.get(config.tracker.target)
    require(
        tracker is None or find_spec(tracker),
        f"tracker={config.tracker.name} is not installed. Run `pip install {tracker}`, or use tracker=none.",
    )
    if uses_vllm(config):
        VllmOptions.read(config.rollout.options)
        if not uses_trl(config):
            logprobs_mode(config.decoding)
    require(
        not uses_vllm(config) or find_spec("vllm"),
        "rollout=vllm needs vLLM, which is not installed. Run `pip install 'grpo-ablation[vllm]'` "
        "(in a checkout: `pip install -c constraints.txt -e '.[vllm]'`), or use rollout=forked.",
    )
    if uses_trl(config):
        refusals = _trl_refusals(config)
        require(
            not refusals, f"trainer=trl cannot run this: {'; '.join(refusals)}. Change that, or use trainer=native."
        )


def _trl_refusals(config: RunConfig) -> list[str]:
    objective, sampling, decoding = config.objective, config.sampling, config.decoding
    capped = objective.importance_cap is not None
    ranks = config.runtime.world_size
    micro_batch = config.trainer.options.get("micro_batch")
    rows = sampling.prompts_per_step * sampling.group_size // ranks
    own_parts = [
        f"{group}={part.name}"
        for group, part in {"kernel": config.kernel, "update": config.update, "rollout": config.rollout}.items()
        if not part.target.startswith(("ablation.", "ablation_kernels."))
    ]
    refused = {
        f"objective={objective.name} is a class that TRL does not have": objective.target != STOCK_OBJECTIVE,
        f"TRL draws prompts uniformly, and has no sampling={sampling.name}": sampling.target != UNIFORM_SAMPLER,
        f"TRL has its own kernel, update and rollout, and would ignore {' and '.join(own_parts)}": bool(own_parts),
        "TRL applies objective.importance_cap only with rollout=vllm": capped and not uses_vllm(config),
        "with objective.importance_cap, TRL renormalises log-probs over decoding.top_k and decoding.top_p": (
            capped and (decoding.top_k > 0 or decoding.top_p < 1)
        ),
        f"sampling.prompts_per_step must be a multiple of the {ranks} devices": sampling.prompts_per_step % ranks != 0,
        f"trainer.micro_batch must be a whole number that divides a device's {rows} rows, not {micro_batch!r}": (
            micro_batch is not None and not (type(micro_batch) is int and micro_batch > 0 and rows % micro_batch == 0)
        ),
    }
    return [reason for reason, applies in refused.items() if applies]
