"""Moves indices to a GPU without waiting for it, and finds them on the host again without asking it.

Reading a GPU's tensor makes the host wait until all queued work is done, and the GPU then idles until more is queued.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_originals = WeakIdKeyDictionary()  # an uploaded tensor -> what it was copied from, and its version then


def upload(values: Tensor, device: torch.device | str) -> Tensor:
    """`values` is on the host, and must not change afterwards."""
    if torch.device(device).type != "cuda":
        return values.to(device)
    uploaded = values.contiguous().pin_memory().to(device, non_blocking=True)
    if not uploaded.is_inference():  # which has no version to show a change by
        _originals[uploaded] = values, uploaded._version
    return uploaded


def on_host(tensor: Tensor) -> Tensor:
    """To read only. It waits for the device unless `tensor` came from `upload` and is unchanged."""
    if tensor.is_cpu:
        return tensor
    original, version = _originals.get(tensor, (None, None))
    return tensor.cpu() if original is None or version != tensor._version else original


def select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, which `on_host` knows if it knows both."""
    if tensor.is_cuda and tensor in _originals and rows in _originals:
        return upload(on_host(tensor)[on_host(rows)], tensor.device)
    return tensor[rows]
