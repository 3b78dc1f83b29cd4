"""Saved state as two byte tensors, since a custom op has a fixed number of outputs.

How many tensors a forward saves, and how large, depends on the peers' lengths and the plan.
"""

import math
import pickle
from functools import lru_cache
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
            entries.append((tensor.dtype, *_placed(tensor.shape), end // tensor.itemsize))
            end += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
    data = torch.empty(end, dtype=torch.uint8, device=device)
    for room, tensor in zip(_views(data, entries), tensors, strict=True):
        if room is not None and tensor is not None and room is not tensor:
            room.copy_(tensor)
    index = torch.frombuffer(bytearray(pickle.dumps((entries, rest))), dtype=torch.uint8)
    return data, index.clone()


def unbundle(data: Tensor, index: Tensor) -> tuple[list[Tensor | None], Any]:
    entries, rest = pickle.loads(index.numpy().tobytes())
    return _views(data, entries), rest


@lru_cache(maxsize=256)
def _placed(shape: torch.Size) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """With the strides of a contiguous tensor."""
    return tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _views(data: Tensor, entries: list[Any]) -> list[Tensor | None]:
    typed: dict[torch.dtype, tuple[Tensor, Any]] = {}
    views = []
    for entry in entries:
        if type(entry) is tuple:
            dtype, shape, strides, offset = entry
            if dtype not in typed:
                typed[dtype] = (flat := data.view(dtype)), flat.storage_offset()
            flat, start = typed[dtype]
            entry = flat.as_strided(shape, strides, start + offset)
        views.append(entry)
    return views
