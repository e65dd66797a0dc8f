"""What each token of a vocabulary writes, and which special tokens only frame a text."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

_BROKEN = "\ufffd"  # what a decoder gives for part of a character
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary names a visible byte by itself, and the others by the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_NAMED = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + rank): byte for rank, byte in enumerate(_HIDDEN)}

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


class TokenTexts:
    """Special tokens are written out. Pieces are bytes, since a token may hold part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def holders(self, text: str) -> list[int]:
        """The tokens that hold all of `text` by themselves."""
        return [token for token, own in enumerate(self._alone) if text in own]

    def can_write(self, text: str) -> bool:
        """False if a byte of `text` is in no token."""
        return self._bytes_written.issuperset(text.encode())

    @cached_property
    def first_pieces(self) -> list[bytes]:
        """What each token writes at the start of a text."""
        return self._as_bytes(self._alone)

    @cached_property
    def later_pieces(self) -> list[bytes]:
        """What each adds after another token. SentencePiece writes a leading space only there."""
        before = self._tokenizer.encode("a", add_special_tokens=False)[-1:]
        start = len(self._decoded([before])[0])
        pairs = self._decoded([[*before, token] for token in range(len(self._tokenizer))])
        return self._as_bytes([text[start:] for text in pairs])

    @cached_property
    def _alone(self) -> list[str]:
        return self._decoded([[token] for token in range(len(self._tokenizer))])

    @cached_property
    def _bytes_written(self) -> frozenset[int]:
        return frozenset(b"".join(self.later_pieces))

    def _decoded(self, rows: list[list[int]]) -> list[str]:
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # a second faster, in every run
            return backend.decode_batch(rows, skip_special_tokens=False)
        return self._tokenizer.batch_decode(rows)

    def _as_bytes(self, texts: Sequence[str]) -> list[bytes]:
        return [self._raw(token, text) if _BROKEN in text else text.encode() for token, text in enumerate(texts)]

    def _raw(self, token: int, text: str) -> bytes:
        name = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_NAMED.__getitem__, name)) if _BYTE_NAMED.keys() >= set(name) else text.encode()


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
