"""Which special tokens only frame a text, and the text without them. Every other special token is part of it."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
# A model that has no chat template may still know the markers of its family's.
_USUAL_MARKER = re.compile(
    r"(?<![a-z])(im_(start|end|sep)|(start|end)_of_turn|(begin|end)_?of_?text|eo[mt]_id|header_id|"
    r"system|user|assistant|inst|pad)(?![a-z])",
    re.IGNORECASE,
)
# A chat template may write these tags too, and a model may declare one as an EOS.
_REASONING_TAG = re.compile(r"think|thought|reason|answer|solution", re.IGNORECASE)
_CHAT = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
_NUMBER_END, _NUMBER_START = re.compile(r"\d[\s.,]*\Z"), re.compile(r"[\s.,]*\d")


def find_markers(tokenizer: Any, eos: Collection[int]) -> frozenset[int]:
    """The special tokens that begin, end or pad a text or a turn. `eos` holds the ids that the model ends on."""
    special = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    special |= {token: tokenizer.convert_ids_to_tokens(token) for token in tokenizer.all_special_ids}
    with_role = {*eos, *(getattr(tokenizer, f"{role}_token_id", None) for role in _ROLES)}
    chat, names = _rendered_chat(tokenizer), set(special.values())

    def is_marker(token: int, name: str) -> bool:
        if _REASONING_TAG.search(name):
            return False
        is_paired = {f"</{name[1:]}", f"<{name[2:]}" if name.startswith("</") else None} & names
        return token in with_role or bool(_USUAL_MARKER.search(name)) or (name in chat and not is_paired)

    return frozenset(token for token, name in special.items() if is_marker(token, name))


def text_without(markers: Collection[int], tokenizer: Any, tokens: Sequence[int]) -> str:
    """What stood on the two sides of a marker stays apart."""
    text = ""
    for is_marker, run in groupby(tokens, markers.__contains__):
        if not is_marker:
            part = tokenizer.decode(list(run), skip_special_tokens=False)
            text += _separator(text, part) + part
    return text


def _separator(before: str, after: str) -> str:
    if not (before and after):
        return ""
    if _NUMBER_START.match(after) and _NUMBER_END.search(before):
        return "; "  # a space would not do: verifiers read `12 345` as one number
    return "" if before[-1].isspace() or after[0].isspace() else " "


def _rendered_chat(tokenizer: Any) -> str:
    for messages in (_CHAT, _CHAT[1:]) if tokenizer.chat_template else ():
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except (TemplateError, TypeError, ValueError):  # some refuse a system message, and some any plain text
            continue
    return ""
