"""The configured architecture with few layers and few tokens, on which long and many rows cost little.

It keeps the width, the heads, the positions and the attention windows, since faults of length hide there.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ablation.config import RunConfig
from ablation.gate.sizes import Reach
from ablation.model.policy import Policy, load_policy

STOP = 1
STOP_STRING = "<7> <1"  # token 7, and then about one in four: rare enough to leave most rows long

_INNER_WIDTH = 64
_VOCABULARY = (256, 8192)  # the least and the most
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@contextmanager
def miniature(config: RunConfig, architecture: Any, reach: Reach) -> Iterator[tuple[RunConfig, Policy] | None]:
    """It is saved in a folder, for engines and trainers that load their own copy. None if it cannot be built."""
    with TemporaryDirectory() as folder:
        model = replace(config.model, name=folder, revision=None)
        config = replace(config, model=model, decoding=replace(config.decoding, stop=()))
        try:
            # With so many tokens to draw from, most samples reach the limit before they draw the one that stops.
            _save(architecture, min(max(_VOCABULARY[0], 2 * config.decoding.max_tokens), _VOCABULARY[1]), folder)
            built = config, load_policy(model, config.runtime, config.seed)
        except Exception as error:  # each architecture has rules of its own for its config
            reach.note(f"Long rows and large batches were not checked: no small copy of this model loads ({error!r}).")
            built = None
        yield built


def _save(architecture: Any, vocabulary: int, folder: str) -> None:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(_shrunk(architecture, vocabulary), dtype=torch.float32)
        model.get_output_embeddings().weight[STOP] *= 0.1
        model(input_ids=torch.arange(2, 6)[None], use_cache=False)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(vocabulary)}, "<0>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"<{STOP}>").save_pretrained(folder)


def few_layers(architecture: Any, layers: Sequence[int]) -> dict[str, Any]:
    """The settings of an architecture that has only these of its layers."""
    settings, depth = architecture.to_dict(), architecture.num_hidden_layers
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            settings[key] = [value[layer] for layer in layers]
    settings.pop("per_layer_config", None)
    depth_key = architecture.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    changes = {depth_key: len(layers), "num_kv_shared_layers": 0}
    return settings | {key: value for key, value in changes.items() if key in settings}


def _shrunk(architecture: Any, vocabulary: int) -> Any:
    depth = architecture.num_hidden_layers
    kinds = getattr(architecture, "layer_types", None) or [""] * depth
    # A layer of each kind, and at least two, so that one reads what another wrote.
    layers = sorted({kinds.index(kind) for kind in kinds})
    settings = few_layers(architecture, layers if len(layers) > 1 else range(min(2, depth)))
    for key, value in settings.items():
        if key.endswith(("intermediate_size", "ffn_dim", "n_inner")) and type(value) is int:
            settings[key] = min(value, _INNER_WIDTH)
        elif key.startswith("vocab_size"):
            settings[key] = vocabulary
    changes = {
        "initializer_range": architecture.hidden_size**-0.5,  # so that attention is neither flat nor sharp
        # Every expert takes every token: among so many tokens, rounding would tip some router's choice.
        "num_experts_per_tok": next(filter(None, map(settings.get, _EXPERT_COUNTS)), None),
    }
    settings |= {key: value for key, value in changes.items() if key in settings}
    return type(architecture).from_dict(settings | {"bos_token_id": 0, "eos_token_id": STOP, "pad_token_id": None})
