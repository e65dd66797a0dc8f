"""What `make gpu-check` runs on, made without Hydra and without a model's files."""

import random
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ablation.config import RunConfig
from ablation.model.device import pick_device, pick_precision
from ablation.model.policy import Policy
from ablation.records import Tokens


class RandomModelSize(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int


QWEN_0_5B = RandomModelSize(151_936, 896, 4864, 24, 14)
QWEN_1_5B = RandomModelSize(151_936, 1536, 8960, 28, 12)
TINY = RandomModelSize(128, 32, 64, 2, 4)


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
