"""Tokenises a prompt once, for every engine and trainer."""

from collections.abc import Sequence
from typing import Any

from ablation.errors import require
from ablation.records import Message, Problem, Tokens


def encode_prompt(tokenizer: Any, problem: Problem) -> Tokens:
    """The prompt's ids. A model that has a BOS gets exactly one, whether the template or the tokenizer adds it."""
    text = problem.prompt
    if not isinstance(text, str):
        require(tokenizer.chat_template, "The model has no chat template. Set task.chat=false, or use a chat model.")
        text = tokenizer.apply_chat_template(as_dicts(text), tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False)
    bos = tokenizer.bos_token_id
    # Of the special tokens that the tokenizer would add, only a BOS belongs: an EOS would end the prompt.
    adds_bos = bos is not None and tokenizer.encode("a")[:1] == [bos]
    return (bos, *ids) if adds_bos and ids[:1] != [bos] else tuple(ids)


def as_dicts(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in messages]
