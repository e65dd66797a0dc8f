"""Weights that may be split over a run's ranks. An ordinary tensor is its own whole, and its own part."""

from typing import Any

from torch import Tensor


def is_split(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing the class of such tensors would slow every start


def whole(tensor: Any) -> Tensor:
    """All of it. Every rank must ask, in the same order."""
    return tensor.full_tensor() if is_split(tensor) else tensor


def own_part(tensor: Any) -> Tensor:
    """What this rank holds of it, outside autograd. Writing to that changes the tensor."""
    return tensor.detach().to_local() if is_split(tensor) else tensor.detach()


def set_whole(tensor: Any, value: Tensor) -> None:
    """Each rank keeps its own part of `value`, which is the same on all of them."""
    part = own_part(tensor)
    if is_split(tensor):
        mesh = tensor.device_mesh
        rows = -(-len(value) // mesh.size())
        value = value[mesh.get_local_rank() * rows :][: len(part)]
    part.copy_(value)
