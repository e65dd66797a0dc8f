"""What each token of a vocabulary writes."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

_BROKEN = "\ufffd"  # what a decoder gives for part of a character
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary names a visible byte by itself, and the others by the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_NAMED = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + rank): byte for rank, byte in enumerate(_HIDDEN)}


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
