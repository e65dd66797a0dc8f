"""What `make gpu-check` runs on, made without Hydra and without a model's files."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ablation.config import RunConfig
from ablation.config.run import component_groups
from ablation.model.device import pick_device, pick_precision
from ablation.model.policy import Policy
from ablation.records import Tokens
from ablation.storage.schema import from_plain


class RandomModelSize(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int


QWEN_0_5B = RandomModelSize(151_936, 896, 4864, 24, 14)
QWEN_1_5B = RandomModelSize(151_936, 1536, 8960, 28, 12)
TINY = RandomModelSize(128, 32, 64, 2, 4)


def shipped_config(options: Mapping[str, str] | None = None, **changes: dict[str, Any]) -> RunConfig:
    """The default config with other `options`, such as {"kernel": "triton"}, and `changes` to its groups' keys."""
    package = Path(__file__).parents[1]
    folder = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
    plain = yaml.safe_load((folder / "config.yaml").read_text())
    chosen = {group: name for entry in plain.pop("defaults") if entry != "_self_" for group, name in entry.items()}
    del chosen["task"]  # problems are made up, and a task's file sets other groups' keys too
    for group, name in (chosen | dict(options or {})).items():
        keys = yaml.safe_load((folder / group / f"{name}.yaml").read_text())
        named = {"name": name} if group in component_groups() else {}
        plain[group] = plain.get(group, {}) | keys | named
    plain["task"] = {"_target_": ""}
    return from_plain(RunConfig, plain | {group: plain[group] | keys for group, keys in changes.items()})


def random_policy(shape: RandomModelSize, config: RunConfig) -> Policy:
    """The same weights each time. Token 12 reads `<12>`, and none is an EOS."""
    architecture = AutoConfig.for_model(
        "qwen2", num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=None, **shape._asdict()
    )
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(shape.vocab_size)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    device = pick_device(config.runtime)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(architecture)
    return Policy(model, PreTrainedTokenizerFast(tokenizer_object=words), pick_precision(config.runtime, device))


def random_prompts(policy: Policy, count: int, length: int) -> list[Tokens]:
    generator = random.Random(0)
    return [tuple(generator.choices(range(policy.architecture.vocab_size), k=length)) for _ in range(count)]
