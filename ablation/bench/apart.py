"""Keeps an object in a process of its own, so that its memory and its engine are its alone."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

_kept: list[Any] = []


class Apart:
    """Stands for `factory(*arguments)`. Each method call runs in that object's process, and waits for its result."""

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self._built = self._process.submit(_keep, factory, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._built.result()
            return self._process.submit(_call, method, *arguments).result()

        return call

    def close(self) -> None:
        """Close the object, if it and its process are still there, and end the process."""
        try:
            self._process.submit(_close).exception()
        except RuntimeError:  # the process has died
            pass
        finally:
            self._process.shutdown()


def _keep(factory: Callable[..., Any], *arguments: Any) -> None:
    _kept.append(factory(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_kept[0], method)(*arguments)


def _close() -> None:
    while _kept:
        _kept.pop().close()
