"""Saved state as two byte tensors, since a custom op has a fixed number of outputs.

How many tensors a forward saves, and how large, depends on the peers' lengths and the plan.
"""

import math
import pickle
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 256


def bundle(tensors: list[Tensor | None], rest: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tensors on `device` in one buffer there, and all else in one on the host."""
    entries: list[Any] = []
    end = ALIGNMENT  # never empty, so the compiler need not ask
    for tensor in tensors:
        if tensor is None or tensor.device != device:
            entries.append(tensor)
        else:
            entries.append((end, tuple(tensor.shape), tensor.dtype))
            end += tensor.nbytes + -tensor.nbytes % ALIGNMENT
    data = torch.empty(end, dtype=torch.uint8, device=device)
    for entry, tensor in zip(entries, tensors, strict=True):
        if isinstance(entry, tuple) and tensor is not None:
            _view(data, *entry).copy_(tensor)
    return data, torch.frombuffer(
        bytearray(pickle.dumps((entries, rest))), dtype=torch.uint8
    ).clone()


def unbundle(data: Tensor, index: Tensor) -> tuple[list[Tensor | None], Any]:
    entries, rest = pickle.loads(index.numpy().tobytes())
    return [_view(data, *entry) if isinstance(entry, tuple) else entry for entry in entries], rest


def _view(data: Tensor, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
