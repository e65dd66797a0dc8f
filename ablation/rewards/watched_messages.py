"""Notices a reward function that takes a list of messages for text, which `len` and `in` allow without an error."""

from collections.abc import Iterator
from typing import Any


class WatchedMessages(list[dict[str, str]]):
    """A completion that records whether it was used whole, as text would be, and whether a message was taken out."""

    used_whole = opened = False

    def __getitem__(self, index: Any) -> Any:
        self.opened = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[dict[str, str]]:
        self.opened = True
        return super().__iter__()

    def __reversed__(self) -> Iterator[dict[str, str]]:
        self.opened = True
        return super().__reversed__()

    def __bool__(self) -> bool:  # asking whether it is empty suits either form
        return super().__len__() > 0

    def __len__(self) -> int:
        self.used_whole = True
        return super().__len__()

    def __contains__(self, value: object) -> bool:
        self.used_whole |= isinstance(value, str)
        return super().__contains__(value)

    def __eq__(self, other: object) -> bool:
        self.used_whole |= isinstance(other, str)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def count(self, value: Any) -> int:
        self.used_whole |= isinstance(value, str)
        return super().count(value)
