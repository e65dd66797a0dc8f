"""Which combinations of options can run, decided at planning and without torch."""

from dataclasses import fields, replace
from importlib.util import find_spec

from ablation.config import Component, RunConfig
from ablation.config.adapters import unstack
from ablation.errors import require
from ablation.rollout.vllm_limits import (
    INSTALL_VLLM,
    TRL_TRAINER,
    VLLM_ROLLOUT,
    VllmOptions,
    check_evaluation,
    logprobs_mode,
)

NATIVE_TRAINER = "ablation.training.native.NativeTrainer"
DENSE_UPDATE = "ablation.training.dense.DenseUpdate"
PACKED_UPDATE = "ablation.training.packed.PackedUpdate"
FORKED_ROLLOUT = "ablation.rollout.forked.ForkedRollout"
STOCK_OBJECTIVE = "ablation.loss.objective.Objective"
UNIFORM_SAMPLER = "ablation.sampling.uniform.UniformSampler"
PLAIN_ROLLOUT = Component(target="ablation.rollout.generate.TransformersRollout", name="transformers")
# The keys of stage 2 that the TRL arm can express. It refuses any other that is not at its default.
_TRL_KEYS = {
    "objective": (
        *("std_scaling", "reduction", "epsilon", "epsilon_high", "beta", "kl_form", "iterations", "minibatches"),
        *("mask_truncated", "importance_cap", "entropy_bonus", "ratio_level", "surrogate"),
    ),
    "sampling": ("group_size", "prompts_per_step", "temperature", "max_tokens", "levels"),
    "optimizer": ("lr", "max_grad_norm", "warmup", "schedule"),
}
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


def plain_config(config: RunConfig) -> RunConfig:
    """With the native loop, and nothing fast in its update."""
    return replace(
        config,
        trainer=Component(target=NATIVE_TRAINER, name="native"),
        kernel=Component(target="ablation_kernels.ReferenceKernel", name="reference"),
        update=replace(config.update, target=DENSE_UPDATE, name="dense", options={}),
    )


def runs_interpreted(config: RunConfig, device: str) -> bool:
    """Whether the shipped Triton kernel would run in the interpreter. For a user's kernel, only the gate can tell."""
    return device == "cpu" and not uses_trl(config) and config.kernel.target.endswith(".TritonKernel")


def check_supported(config: RunConfig) -> None:
    """Raise UsageError if `config` must not be planned: it cannot run, or nothing would notice it going wrong."""
    check_runnable(config)
    require(
        not (uses_trl(config) and uses_vllm(config)) or config.decoding.is_unrestricted,
        "With decoding.top_k or decoding.top_p, TRL's vLLM reports log-probs of another distribution than the trainer "
        "scores, so stale or wrong weights would go unnoticed. Set decoding.top_k=0 decoding.top_p=1, or use "
        "trainer=native or rollout=transformers.",
    )


def check_runnable(config: RunConfig) -> None:
    """Raise UsageError if this installation cannot run `config` as it is written."""
    check_evaluation(config)
    config = config.for_training()
    groups, minibatches = config.sampling.prompts_per_step, config.objective.minibatches
    require(
        groups % minibatches == 0,
        f"objective.minibatches={minibatches} does not divide the {groups} groups of sampling.prompts_per_step, and a "
        "minibatch holds whole groups. Change either.",
    )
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
        f"rollout=vllm needs vLLM, which is not installed. {INSTALL_VLLM}, or use rollout=forked.",
    )
    if config.runtime.is_sharded:
        require(
            config.trainer.target == NATIVE_TRAINER,
            f"trainer={config.trainer.name} cannot run under runtime.sharding=fsdp. Use trainer=native.",
        )
        require(
            not unstack(config.model).adapters,
            f"model.name={config.model.name} is a LoRA adapter, and merging it would take the whole model on one "
            "device. Under runtime.sharding=fsdp, merge it first, and name the merged model.",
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
    shares = ranks * objective.minibatches
    micro_batch = config.trainer.options.get("micro_batch")
    rows = sampling.prompts_per_step * sampling.group_size // shares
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
            capped and not decoding.is_unrestricted
        ),
        f"sampling.prompts_per_step must be a multiple of the {ranks} devices, times objective.minibatches": (
            sampling.prompts_per_step % shares != 0
        ),
        "GRPOTrainer has no objective.ratio_level=product": objective.ratio_level == "product",
        "GRPOTrainer has no objective.kl_form=reward": objective.kl_form == "reward" and objective.beta > 0,
        "TRL's CISPO has objective.reduction=token": objective.surrogate == "cispo" and objective.reduction != "token",
        f"trainer.micro_batch must be a whole number that divides a device's {rows} rows, not {micro_batch!r}": (
            micro_batch is not None and not (type(micro_batch) is int and micro_batch > 0 and rows % micro_batch == 0)
        ),
    }
    for group, known in _TRL_KEYS.items():
        part = getattr(config, group)
        for key in (each.name for each in fields(part)[len(fields(Component)) :] if each.name not in known):
            refused[f"GRPOTrainer has no {group}.{key}"] = getattr(part, key) != getattr(type(part)(target=""), key)
    return [reason for reason, applies in refused.items() if applies]
