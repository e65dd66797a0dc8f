"""Tokenises a prompt once, for every engine and trainer."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from ablation.errors import require
from ablation.records import Message, Problem, Tokens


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
