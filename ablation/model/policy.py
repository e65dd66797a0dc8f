"""A Hugging Face causal LM, split into a backbone that gives hidden states and a head that kernels can fuse."""

import copy
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ablation.config import DecodingConfig, LoraConfig, ModelConfig, RuntimeConfig, pocket
from ablation.config.adapters import unstack
from ablation.errors import UsageError, require
from ablation.model.device import pick_device, pick_precision
from ablation.model.hub_cache import location
from ablation.model.stops import StopRule, can_span_tokens, token_transitions
from ablation.model.tokens import TokenTexts, find_markers, text_without
from ablation.records import Tokens
from ablation.stats.seeds import stream_seed
from ablation_kernels import Head

_ADAPTED_HEAD = "The kernels cannot fuse a head that has a LoRA adapter. Take the head out of model.lora.targets."


class Policy:
    """The model stays in evaluation mode: with dropout, a batch scored twice would not have ratio 1."""

    def __init__(
        self, model: Any, tokenizer: Any = None, precision: torch.dtype = torch.float32, revision: str | None = None
    ) -> None:
        self.model = model.eval()
        self.stays_still = False  # a promise that the weights never move, so that they can be their own reference
        self.tokenizer = tokenizer
        self.precision = precision
        self.revision = revision  # of a hub model; a plan pins it to a commit
        self.version = 0  # counts changes to the weights, for engines that keep a copy of them
        self.has_adapter = hasattr(model, "peft_config")
        self.causal_lm = model.get_base_model() if self.has_adapter else model
        self.architecture = self.causal_lm.config.get_text_config()
        self._stop_tokens: dict[tuple[str, ...], frozenset[int]] = {}
        self._transitions: dict[tuple[str, ...], np.ndarray] = {}

    @property
    def device(self) -> torch.device:
        return self.model.device

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def frozen_copy(self) -> "Policy":
        return Policy(copy.deepcopy(self.model).requires_grad_(False), self.tokenizer, self.precision, self.revision)

    def save(self, folder: Path) -> None:
        """Write what `from_pretrained` loads: the whole model, or a LoRA adapter that names its base."""
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @property
    def is_sharded(self) -> bool:
        """If so, a decoder layer has its whole weights only while it is being called."""
        return False

    def together(self) -> AbstractContextManager:
        """Every rank enters it. Inside, each may make as many passes through the model as it needs."""
        return nullcontext()

    def sampling(self) -> AbstractContextManager:
        """`together`, for an engine that is about to run the model for token after token."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.precision, enabled=self.precision.itemsize < 4)

    def hidden(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Tokens [B, L] -> the head's input [B, L, H]."""
        return self.causal_lm.base_model(input_ids=tokens, use_cache=False, **arguments)[0]

    def head(self, temperature: float = 1.0) -> Head:
        return replace(self._head, temperature=temperature)

    @cached_property
    def _head(self) -> Head:
        layer = self.causal_lm.get_output_embeddings()
        require(not hasattr(layer, "base_layer"), _ADAPTED_HEAD)
        refusal = (
            f"The head of this {self.architecture.model_type} model is not a linear layer with a scale and a soft "
            "cap, so the kernels cannot reproduce it. Use trainer=trl rollout=transformers."
        )
        require(isinstance(layer, nn.Linear), refusal)
        scale = getattr(self.architecture, "logit_scale", None) or 1.0
        scale /= getattr(self.architecture, "logits_scaling", None) or 1.0
        softcap = getattr(self.architecture, "final_logit_softcapping", None)
        head = Head(layer.weight, layer.bias, logit_scale=scale, softcap=softcap)
        tokens = torch.arange(3, 7, device=self.device)[None]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            hidden = self.hidden(tokens)
            require(hidden.shape[-1] == layer.in_features, refusal)
            require(nearly_equal(head.logits(hidden), self.model(input_ids=tokens, use_cache=False).logits), refusal)
        return head

    def stop_tokens(self, decoding: DecodingConfig) -> frozenset[int]:
        """Every EOS id that the model declares, and every token that holds one of `decoding.stop`.

        A stop string may also be written by several tokens. Only `stop_rule` knows of those.
        """
        if decoding.stop not in self._stop_tokens:
            stops = self._eos_tokens()
            for stop in decoding.stop:
                holders = self.token_texts.holders(stop)
                require(
                    holders or self.token_texts.can_write(stop),
                    f"This model's tokens cannot write {stop!r}, so it would stop nothing. Change decoding.stop.",
                )
                stops.update(holders)
            self._stop_tokens[decoding.stop] = frozenset(stops)
        return self._stop_tokens[decoding.stop]

    def stop_rule(self, decoding: DecodingConfig) -> StopRule:
        spanning = tuple(filter(can_span_tokens, decoding.stop))
        if spanning and spanning not in self._transitions:
            self._transitions[spanning] = token_transitions(spanning, self.token_texts, self.architecture.vocab_size)
        return StopRule(self.stop_tokens(decoding), self._transitions.get(spanning))

    @cached_property
    def token_texts(self) -> TokenTexts:
        return TokenTexts(self.tokenizer)

    def decode(self, tokens: Tokens) -> str:
        """The text that verifiers and rewards read. It keeps tags such as `</think>`, also if they are special."""
        return text_without(self._markers, self.tokenizer, tokens)

    @cached_property
    def _markers(self) -> frozenset[int]:
        return find_markers(self.tokenizer, self._eos_tokens())

    def _eos_tokens(self) -> set[int]:
        tokens: set[int] = set()
        for source in (self.tokenizer, self.architecture, self.causal_lm.generation_config):
            ids = getattr(source, "eos_token_id", None)
            tokens.update([ids] if isinstance(ids, int) else ids or ())
        return tokens


def nearly_equal(ours: Tensor, stock: Tensor) -> bool:
    """Whether two forward passes differ by rounding alone. The gate judges closely; this spots another formula."""
    tolerance = max(1e-3, 8 * torch.finfo(stock.dtype).eps)
    return bool((ours - stock).norm() <= tolerance * stock.norm())


def load_policy(config: ModelConfig, runtime: RuntimeConfig, seed: int = 0) -> Policy:
    """Load fp32 master weights onto the run's device. `seed` initialises a LoRA adapter.

    If `config.name` is itself an adapter, the model is the one under it with the adapter merged in.
    """
    device = pick_device(runtime)
    model, tokenizer = load_model(config, torch.float32)
    revision = unstack(config).base.revision
    return Policy(with_lora(model, config, seed).to(device), tokenizer, pick_precision(runtime, device), revision)


def load_model(config: ModelConfig, dtype: torch.dtype | str, architecture: Any = None) -> tuple[Any, Any]:
    """The model on the CPU, and its tokenizer. With the dtype "auto", the weights stay mapped from their files."""
    stack = unstack(config)
    base, adapters = stack
    if pocket.is_pocket(base):
        base = replace(base, name=str(_pocket_folder(base)))  # TRL and vLLM load it again by this name
    found, source = location(base), {"revision": base.revision, "trust_remote_code": False}
    try:
        architecture = architecture or AutoConfig.from_pretrained(found, **source)
        # The default attention, SDPA, silently drops a soft cap.
        has_softcap = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
        model = AutoModelForCausalLM.from_pretrained(
            found, config=architecture, dtype=dtype, attn_implementation="eager" if has_softcap else None, **source
        )
        tokenizer = AutoTokenizer.from_pretrained(str(stack.tokenizer_folder or found), **source)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load model.name={config.name} as a causal language model: {str(error).splitlines()[0]} "
            "Give a hub id, or a folder that holds a model and its tokenizer."
        ) from error
    model.name_or_path = model.config.name_or_path = base.name  # an adapter's model card repeats it
    for folder in reversed(adapters):
        model = _merged(model, folder)
    return model, tokenizer


def _pocket_folder(model: ModelConfig) -> Path:
    """A plan pins the revision, and its jobs never teach: they would be charged, and nobody would check the result."""
    folder = pocket.described_folder(model) if model.revision else pocket.taught_folder(model)
    require(
        (folder / pocket.WEIGHTS).is_file(),
        f"The pocket model is gone from {folder}. `ablate resume` teaches it again. On a cluster, set XDG_CACHE_HOME "
        "to a folder that every node sees. Outside a study, leave out model.revision.",
    )
    return folder


def with_lora(model: Any, config: ModelConfig, seed: int) -> Any:
    """`model` under a new adapter, if `config` asks for one."""
    if not config.lora.rank:
        return model
    model = _with_adapter(model, config.lora, seed)
    # What a saved adapter says that it rests on.
    settings = model.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = config.name, unstack(config).base.revision
    return model


def check_adapter(policy: Policy, lora: LoraConfig) -> None:
    """Raises UsageError unless such an adapter fits the model. It is tried on a copy that has no weights."""
    with torch.device("meta"):
        model = _with_adapter(AutoModelForCausalLM.from_config(policy.causal_lm.config), lora, 0)
    require(not hasattr(model.get_output_embeddings(), "base_layer"), _ADAPTED_HEAD)


def _merged(model: Any, folder: Path) -> Any:
    import peft

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # they would stay as they were made
            adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, SafetensorError, UserWarning) as error:
        raise UsageError(
            f"The adapter in {folder} does not load on the model that it names: {str(error)[:300]} "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error
    merged = adapted.merge_and_unload().requires_grad_(True)
    vars(merged).pop("peft_config", None)
    return merged


def _with_adapter(model: Any, lora: LoraConfig, seed: int) -> Any:
    import peft

    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets) or "all-linear", task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stream_seed(seed, "adapter"))
        try:
            return peft.get_peft_model(model, settings)
        except ValueError as error:
            raise UsageError(f"model.lora.targets does not fit this model: {str(error).splitlines()[0]}") from error
