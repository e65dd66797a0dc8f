"""Loads a model straight into shards. Its files stay mapped, and only one layer at a time becomes fp32."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from ablation.config import ModelConfig, RuntimeConfig
from ablation.model.device import pick_device, pick_precision
from ablation.model.policy import load_model, with_lora
from ablation.training.ranks import Ranks
from ablation.training.sharded.policy import ShardedPolicy


def load_sharded(config: ModelConfig, runtime: RuntimeConfig, seed: int = 0) -> ShardedPolicy:
    """It holds the same values as the policy of `load_policy`."""
    Ranks.current()
    device = pick_device(runtime)
    model, tokenizer = load_model(config, "auto")
    stored = {weight: weight.data for weight in model.parameters()}
    _pretend_fp32(model)
    model = with_lora(model, config, seed)
    values = {name: stored.pop(weight, weight.data) for name, weight in model.named_parameters()}
    return ShardedPolicy(model, values.pop, device, tokenizer, pick_precision(runtime, device), config.revision)


def _pretend_fp32(model: Any) -> None:
    """Each weight becomes one repeated zero, which is enough to build an adapter on."""
    for weight in model.parameters():
        weight.data = torch.zeros(()).expand(weight.shape)
    with init_empty_weights(include_buffers=False):
        fresh = dict(AutoModelForCausalLM.from_config(model.config, dtype=torch.float32).named_buffers())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        # One that is computed, not saved, was rounded to the files' precision.
        buffer.data = buffer.to(fresh[name].dtype) if name in saved else fresh[name]
