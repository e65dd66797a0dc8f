"""A prompt as the model reads it: its tokens in a run, and their count at planning, which needs no torch."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, partial
from heapq import nlargest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ablation.config import DecodingConfig, ModelConfig, pocket
from ablation.config.adapters import unstack
from ablation.errors import UsageError, require
from ablation.records import Message, Problem, Tokens

_ADDED_TOKENS = 4  # a BOS and a leading space, with room to spare
_BATCH = 4096
_SAMPLED_PROMPTS = 32
CHARACTERS_A_TOKEN = 3


def encode_prompt(tokenizer: Any, problem: Problem) -> Tokens:
    """The prompt's ids. A model that has a BOS gets exactly one, whether the template or the tokenizer adds it."""
    require(
        isinstance(problem.prompt, str) or tokenizer.chat_template,
        "The model has no chat template. Set task.chat=false, or use a chat model.",
    )
    text = rendered(problem, partial(tokenizer.apply_chat_template, tokenize=False))
    ids = tokenizer.encode(text, add_special_tokens=False)
    bos = tokenizer.bos_token_id
    # Of the special tokens that the tokenizer would add, only a BOS belongs: an EOS would end the prompt.
    adds_bos = bos is not None and tokenizer.encode("a")[:1] == [bos]
    return (bos, *ids) if adds_bos and ids[:1] != [bos] else tuple(ids)


def rendered(problem: Problem, apply_chat_template: Callable[..., str]) -> str:
    """The text that the model reads."""
    if isinstance(problem.prompt, str):
        return problem.prompt
    # An unfinished turn goes where the model's first tokens would. Given as a message, templates for reasoning
    # models would cut it at its think tags, or put an empty think block before it.
    messages, started = problem.prompt, ""
    if messages[-1].role == "assistant":
        messages, started = messages[:-1], messages[-1].content
    opening = apply_chat_template(
        as_dicts(messages),
        add_generation_prompt=True,
        strftime_now=datetime.fromisoformat(problem.chat.date).strftime,
        **problem.chat.arguments,
    )
    if started.startswith("<think>") and opening.rstrip().endswith("<think>"):  # the template opens the block itself
        opening = opening.rstrip().removesuffix("<think>")
    return opening + started


def as_dicts(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in messages]


class PromptLengths(NamedTuple):
    usual: int
    longest: int
    shared: int  # the start that all prompts have in common


class PromptRuler:
    def __init__(self, model: ModelConfig, decoding: DecodingConfig, length_key: str = "decoding.max_tokens") -> None:
        self._length_key = length_key
        stack = unstack(model)
        self._model, self._tokenizer_folder, self._decoding = stack.base, stack.tokenizer_folder, decoding

    @cached_property
    def chat_template(self) -> str | None:
        if path := self._file("chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        template = self._tokenizer_settings.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    def too_long(self, problems: Sequence[Problem]) -> dict[int, str]:
        """The index of each problem whose prompt does not fit, and why."""
        limit, reason = self._limit
        # A token covers a byte at least, so most prompts are cleared without loading the tokenizer.
        texts = enumerate(map(self.text, problems))
        doubtful = [(index, text) for index, text in texts if len(text.encode()) + _ADDED_TOKENS > limit]
        faults = {}
        for start in range(0, len(doubtful), _BATCH):
            indices, batch = zip(*doubtful[start : start + _BATCH], strict=True)
            for index, count in zip(indices, self._count(batch), strict=True):
                if count > limit:
                    place = problems[index].source or problems[index].id
                    faults[index] = f"{place}: the prompt has {count:,} tokens, and {reason}"
        return faults

    def lengths(self, problems: Sequence[Problem]) -> PromptLengths:
        """In tokens, from a sample and from the prompts with the most characters."""
        usual = [self.text(problem) for problem in problems[:: max(1, len(problems) // _SAMPLED_PROMPTS)]]
        longest = nlargest(_SAMPLED_PROMPTS, problems, key=lambda problem: len(str(problem.prompt)))
        texts = [_common_start(min(usual), max(usual)), *usual, *map(self.text, longest)]
        if self._file("tokenizer.json"):
            shared, *counts = self._count(texts)
        else:  # converting an older tokenizer would import torch
            shared, *counts = (len(text) // CHARACTERS_A_TOKEN + 1 for text in texts)
        return PromptLengths(round(fmean(counts[: len(usual)])), max(counts), min(shared, *counts))

    @cached_property
    def _limit(self) -> tuple[int, str]:
        settings, decoding = self._settings("config.json"), self._decoding
        settings = settings.get("text_config") or settings
        context = settings.get("max_position_embeddings") or settings.get("n_positions")
        if not context or context - decoding.max_tokens >= decoding.max_prompt_tokens:
            return decoding.max_prompt_tokens, f"decoding.max_prompt_tokens is {decoding.max_prompt_tokens:,}"
        room = context - decoding.max_tokens
        require(room > 0, f"{self._length_key} must be below the model's context of {context:,} tokens. Lower it.")
        return room, f"the model's context of {context:,} leaves {room:,} beside {self._length_key}"

    def text(self, problem: Problem) -> str:
        """As the model reads it."""
        if isinstance(problem.prompt, str):
            return problem.prompt
        from jinja2 import TemplateError

        require(
            self.chat_template,
            f"The prompts are chat messages, but {self._model.name} has no chat template. "
            "Use a chat model, or give prompts as text with task.chat=false.",
        )
        try:
            return rendered(problem, self._apply_chat_template)
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(
                f"{problem.source or problem.id}: the model's chat template refuses these messages ({error}). "
                "Change their roles, task.system or task.chat_template_kwargs."
            ) from error

    def _apply_chat_template(self, messages: list[dict[str, str]], **arguments: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        texts, _ = render_jinja_template(
            [messages], chat_template=self.chat_template, **self._special_tokens | arguments
        )
        return texts[0]

    def _count(self, texts: Sequence[str]) -> list[int]:
        """As `encode_prompt` counts."""
        tokenizer = self._tokenizer
        bos = tokenizer.token_to_id(self._special_tokens.get("bos_token", ""))
        adds_bos = tokenizer.encode("a").ids[:1] == [bos]
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [len(encoding) + (adds_bos and encoding.ids[:1] != [bos]) for encoding in encodings]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            if path := self._file("tokenizer.json"):
                tokenizer = Tokenizer.from_file(str(path))
            else:  # only transformers can convert the older formats, and this import costs seconds
                from transformers import AutoTokenizer

                tokenizer = AutoTokenizer.from_pretrained(self._model.name, revision=self._model.revision)
                tokenizer = tokenizer.backend_tokenizer
        except Exception as error:  # tokenizers raises a bare Exception
            raise UsageError(f"Cannot load the tokenizer of {self._model.name}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _tokenizer_settings(self) -> dict[str, Any]:
        return self._settings("tokenizer_config.json")

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        tokens = {name: value for name, value in self._tokenizer_settings.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _settings(self, name: str) -> dict[str, Any]:
        path = self._file(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise UsageError(f"{path} is not valid JSON ({error}). Download or save the model again.") from error

    @cached_property
    def _folder(self) -> Path:
        model = self._model
        return pocket.described_folder(model) if pocket.is_pocket(model) else Path(model.name).expanduser()

    def _file(self, name: str) -> Path | None:
        """One of the model's files; None if the model has no such file."""
        own = None if name == "config.json" else self._tokenizer_folder
        folder = own or self._folder
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repository, revision = self._model.name, self._model.revision
        try:
            if cached := try_to_load_from_cache(repository, name, revision=revision):
                return Path(cached) if isinstance(cached, str) else None  # the cache also remembers absent files
            return Path(hf_hub_download(repository, name, revision=revision))
        except (errors.EntryNotFoundError, OSError, ValueError) as error:
            # Offline, a model that is in the cache is as complete as it will get.
            if name != "config.json" and (isinstance(error, errors.EntryNotFoundError) or self._file("config.json")):
                return None
            raise UsageError(
                f"Cannot find the model '{repository}': it is not a folder, and the hub gave no {name} for it "
                f"({type(error).__name__}). Check model.name, your network and, for a gated model, your login."
            ) from error


def _common_start(first: str, last: str) -> str:
    return first[: next((at for at, pair in enumerate(zip(first, last, strict=False)) if len(set(pair)) > 1), None)]
