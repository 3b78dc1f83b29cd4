"""Cheap readings of many large tensors, which change when the tensors do."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from seqweave.checksum import checksum
from seqweave.readback import read_later

WHOLE = 4096  # A sample has at least this many values, or all.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample(x: Tensor) -> Tensor:
    """A vector with a value from every row and column. It depends on the order in memory."""
    x = _in_memory_order(x).contiguous()
    is_short_vector = x.ndim == 1 and x.numel() <= WHOLE
    return x if is_short_vector else x.as_strided(*_lattice(x.shape))


def total(x: Tensor) -> Tensor:
    """The wrapping sum of all values' bits, as a vector of one. It needs no temporary."""
    bits = _as_integers(x)
    return bits.sum(dtype=bits.dtype).view(1)


class Samples:
    """Of some tensors. Being views, they follow what is written to those."""

    def __init__(self, tensors: Sequence[Tensor], keep: Callable[[Tensor], Tensor] | None = None):
        self._strides = hash(tuple(map(Tensor.stride, tensors)))
        self._on_host: list[np.ndarray] = []
        self._alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for vector in map(sample, tensors):
            vector = keep(vector) if keep else vector
            if vector.is_cpu:
                # `numpy()` would fix the storage's size, and FSDP frees a weight by resizing it.
                self._on_host.append(np.from_dlpack(_as_integers(vector)))
            else:
                self._alike[vector.device, vector.dtype].append(vector)

    def digest_later(self) -> Callable[[], int]:
        """With the strides. Reading it waits at most for the work that is queued so far."""
        on_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for (device, _), same in self._alike.items():
            on_device[device].append(torch.cat(same).view(torch.uint8))
        reads = [read_later(checksum(torch.cat(parts))) for parts in on_device.values()]
        code = 0
        for values in map(np.ascontiguousarray, self._on_host):
            code = zlib.crc32(values.data, code)
        return lambda: sum((read() for read in reads), self._strides + code) % 2**63


def is_sampled_in_place(x: Tensor) -> bool:
    return _in_memory_order(x).is_contiguous() and not (x.is_conj() or x.is_neg())


def _in_memory_order(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))


def _as_integers(x: Tensor) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()
    return x.view(_INTEGERS[x.element_size()])


@lru_cache(maxsize=4096)
def _lattice(shape: torch.Size) -> tuple[tuple[int], tuple[int]]:
    """The sample's size and stride."""
    count = shape.numel()
    if count < 2 * WHOLE:
        return (count,), (1,)
    # As the matrix that is nearest to a square. A very thin one would be read almost whole.
    widths = (math.prod(shape[dim:]) for dim in range(len(shape)))
    side, width = max((min(width, count // width), width) for width in widths)
    step = min(max(side, math.isqrt(count) // 16), count // WHOLE)
    while math.gcd(step, width) > 1:
        step -= 1
    return (-(-count // step),), (step,)
