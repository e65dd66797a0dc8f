"""The pocket model's recipe and its folder in the cache. Planning needs all of it but the weights, and no torch."""

import json
import os
import string
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablation.config.run import ModelConfig
from ablation.errors import UsageError, require
from ablation.storage.files import write_text
from ablation.storage.schema import digest

NAME = "builtin/pocket"
WEIGHTS = "model.safetensors"
PAD, BOS, EOS, UNKNOWN = SPECIAL_TOKENS = "<pad>", "<s>", "</s>", "<unk>"
ANSWER_MARK = "#### "
VOCABULARY = (*SPECIAL_TOKENS, ANSWER_MARK, *string.digits, *"+=\n")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    edition: int = 1  # rises with any change to the lessons' or the teaching's code that changes the weights
    seed: int = 0
    layers: int = 2
    width: int = 96
    inner: int = 224
    heads: int = 4
    terms: tuple[int, ...] = (4, 5, 6)
    slip_chance: float = 0.25  # that a step of a lesson's working is off by one or two
    guess_chance: float = 0.06  # that a lesson breaks off before a step, and guesses
    steps: int = 1000
    batch: int = 24
    lr: float = 3e-3


RECIPE = Recipe()


def revision() -> str:
    """What a plan pins the model to, as it pins a hub model to a commit."""
    return digest([RECIPE, _description()])[:12]


def is_pocket(model: ModelConfig) -> bool:
    return model.name == NAME


def described_folder(model: ModelConfig) -> Path:
    """A transformers folder, which lacks the weights until the model has been taught."""
    require(
        model.revision in (None, revision()),
        f"This release teaches the pocket model by the recipe {revision()}, and model.revision asks for "
        f"{model.revision}. Leave that key out; a study that holds it goes on with the release that planned it.",
    )
    folder = _cache() / f"pocket-{revision()}"
    try:
        for name, content in _description().items():
            if not (folder / name).is_file():
                write_text(folder / name, json.dumps(content, indent=1))
    except OSError as error:
        raise UsageError(
            f"Cannot keep the pocket model in {folder} ({error.strerror}). Set XDG_CACHE_HOME to a folder of your own."
        ) from error
    return folder


def taught_folder(model: ModelConfig) -> Path:
    """Teaches the model unless the cache has it. A process of its own keeps torch out of this one, and its state."""
    folder = described_folder(model)
    if not (folder / WEIGHTS).is_file():
        print(f"Teaching the pocket model, which takes about a minute. It is kept in {folder}.", file=sys.stderr)
        teacher = subprocess.run(
            [sys.executable, "-P", "-m", "ablation.training.teaching", folder],
            env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        cause = teacher.stderr.strip().rpartition("\n")[2] or f"exit status {teacher.returncode}"
        require(teacher.returncode == 0, f"Teaching the pocket model failed ({cause}). Run the command again.")
    return folder


def _cache() -> Path:
    """The rule of the hub's cache, on every system."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "grpo-ablation"


def _description() -> dict[str, dict[str, Any]]:
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    special = {"pad_token": PAD, "bos_token": BOS, "eos_token": EOS}
    architecture = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(VOCABULARY),
        "num_hidden_layers": RECIPE.layers,
        "hidden_size": RECIPE.width,
        "intermediate_size": RECIPE.inner,
        "num_attention_heads": RECIPE.heads,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "initializer_range": 0.06,
        "tie_word_embeddings": False,
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    start, text = {"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, "special": True} | plain for token in SPECIAL_TOKENS],
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": rf"{ANSWER_MARK}|[\s\S]"},
            "behavior": "Isolated",
            "invert": False,
        },
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": UNKNOWN},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {BOS: {"id": BOS, "ids": [ids[BOS]], "tokens": [BOS]}},
        },
        "decoder": {"type": "Fuse"},
    }
    return {
        "config.json": architecture | {f"{role}_id": ids[token] for role, token in special.items()},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": special | {"unk_token": UNKNOWN, "tokenizer_class": "PreTrainedTokenizerFast"},
    }
