"""CUDA graphs on the pretend device. A replay runs no Python: it repeats the operations on the memory they had."""

import weakref
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes


def leaves(tree):
    """This and `mapped` run for every operation, where torch's general versions would take most of the time."""
    if isinstance(tree, dict):
        return leaves([*tree.values()])
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, list | tuple) else [tree]


def mapped(kind, function, tree):
    if isinstance(tree, dict):
        return {key: mapped(kind, function, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(mapped(kind, function, part) for part in tree)
    return function(tree) if isinstance(tree, kind) else tree


@dataclass(frozen=True)
class Buffer:
    """Where an operation found a tensor. Like a graph, it does not keep the memory alive."""

    memory: tuple[str, int]  # ("given", an address), or ("made", a count of what the trace made before it)
    layout: tuple
    dtype: torch.dtype
    storage: weakref.ref = field(compare=False)

    def tensor(self):
        if (storage := self.storage()) is None:
            raise RuntimeError("A graph was replayed on memory that has been freed.")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Trace:
    """Two traces have equal `operations` if they did the same, with the same constants, on the same buffers."""

    def __init__(self):
        self.operations = []
        self._made = {}  # by the storage's id; they are kept, so that none is used twice

    def record(self, compute, func, args, kwargs):
        result = compute(func, args, kwargs)
        if not func.is_view:
            given = {id(leaf.untyped_storage()) for leaf in _tensors((args, kwargs))}
            for storage in (leaf.untyped_storage() for leaf in _tensors(result)):
                if id(storage) not in given:
                    self._made[id(storage)] = len(self._made), storage
            self.operations.append((func, *mapped(torch.Tensor, self._buffer, (args, kwargs, result))))
        return result

    def _buffer(self, tensor):
        storage = tensor.untyped_storage()
        memory = ("made", self._made[id(storage)][0]) if id(storage) in self._made else ("given", storage.data_ptr())
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return Buffer(memory, layout, tensor.dtype, weakref.ref(storage))


class Graph(Trace):
    def __init__(self):
        super().__init__()
        self._overwritten = []

    def record(self, compute, func, args, kwargs):
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs[argument.name]
                self._overwritten += [(tensor, tensor.clone()) for tensor in _tensors(written)]
        return super().record(compute, func, args, kwargs)

    def end_capture(self):
        """A real capture computes nothing, so what this one wrote is undone."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    def replay(self, compute):
        with _disable_current_modes(), torch.inference_mode():
            for func, *buffers in self.operations:
                args, kwargs, results = mapped(Buffer, Buffer.tensor, buffers)
                for result, computed in zip(_tensors(results), _tensors(compute(func, args, kwargs)), strict=True):
                    if result.data_ptr() != computed.data_ptr():
                        result.copy_(computed)


def _tensors(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
