"""python -m ablation.training.teaching FOLDER. Teaches the pocket model by next-token training, from a seed."""

import sys
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ablation.config.pocket import EOS, RECIPE, WEIGHTS, Recipe
from ablation.stats.seeds import stream_seed
from ablation.storage.files import replacing
from ablation.tasks.sums import lessons

_WARMUP, _DECAY = 0.05, 0.4  # shares of the steps
_UNSCORED = -100


def teach(folder: Path, recipe: Recipe) -> None:
    """Adds the weights to a folder that describes the model. They appear whole, or not at all."""
    torch.manual_seed(stream_seed(recipe.seed, "pocket"))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    tokenizer, to_learn = AutoTokenizer.from_pretrained(folder), lessons(recipe)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, betas=(0.9, 0.98), fused=True)
    for step in range(recipe.steps):
        share = min((step + 1) / recipe.steps / _WARMUP, 1, (1 - step / recipe.steps) / _DECAY)
        optimizer.param_groups[0]["lr"] = share * recipe.lr
        tokens, labels = _batch(tokenizer, list(islice(to_learn, recipe.batch)))
        model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if not (folder / WEIGHTS).exists():  # a study may already rest on what another process taught meanwhile
        with replacing(folder / WEIGHTS) as scratch:
            scratch.write_bytes(save(model.state_dict(), {"format": "pt"}))


def _batch(tokenizer: Any, worked: list[tuple[str, str]]) -> tuple[Tensor, Tensor]:
    """Padded on the right, which needs no mask. Only the working is scored."""
    tokens = torch.tensor(tokenizer([prompt + working + EOS for prompt, working in worked], padding=True).input_ids)
    starts = torch.tensor([len(ids) for ids in tokenizer([prompt for prompt, _ in worked]).input_ids])
    is_prompt = torch.arange(tokens.shape[1]) < starts[:, None]
    return tokens, tokens.masked_fill(is_prompt | (tokens == tokenizer.pad_token_id), _UNSCORED)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the order of a sum depends on the threads, and the weights must come out the same again
    teach(Path(sys.argv[1]), RECIPE)
