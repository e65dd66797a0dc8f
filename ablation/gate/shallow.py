"""The configured model with its first layers alone, for a gate that has no room for all of them.

It keeps the real embedding, head, width and weights. No option that the gate judges treats later layers otherwise.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig
from transformers.utils import logging

from ablation.config import RunConfig
from ablation.config.adapters import unstack
from ablation.gate.miniature import few_layers
from ablation.model.hub_cache import location
from ablation.model.policy import load_model
from ablation.training.ranks import Ranks

LAYERS = 2


@contextmanager
def first_layers(config: RunConfig, folder: Path) -> Iterator[RunConfig]:
    """It is saved under `folder` for the while, where every rank and any engine can load it."""
    ranks = Ranks.current()
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".first-layers-", dir=folder) as own:
        name = ranks.on_main(lambda: _save(config, own))
        yield replace(config, model=replace(config.model, name=name, revision=None))
        ranks.gather(None)


def _save(config: RunConfig, folder: str) -> str:
    base = unstack(config.model).base
    whole = AutoConfig.from_pretrained(location(base), revision=base.revision).get_text_config()
    architecture = type(whole).from_dict(few_layers(whole, range(min(LAYERS, whole.num_hidden_layers))))
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it lists each weight that is left out
    try:
        model, tokenizer = load_model(config.model, "auto", architecture)
    finally:
        logging.set_verbosity(verbosity)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
