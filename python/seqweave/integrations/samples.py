"""Cheap readings of many large tensors, which change when the tensors do."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from seqweave.checksum import checksum
from seqweave.readback import read_later

WHOLE = 4096  # A sample has at least this many values, or all.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample(x: Tensor) -> Tensor:
    """A vector with a value from every row and column. It depends on the order in memory."""
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).contiguous()
    is_short_vector = x.ndim == 1 and x.numel() <= WHOLE
    return x if is_short_vector else x.as_strided(*_lattice(x.shape))


def total(x: Tensor) -> Tensor:
    """The wrapping sum of all values' bits, as a vector of one. It needs no temporary."""
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    integers = _INTEGERS[x.element_size()]
    return x.view(integers).sum(dtype=integers).view(1)


def digest_later(tensors: Sequence[Tensor]) -> Callable[[], int]:
    """Of their samples and strides. Reading it waits at most for the work that is queued so far."""
    strides = hash(tuple(map(Tensor.stride, tensors)))
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for vector in map(sample, tensors):
        alike[vector.device, vector.dtype].append(vector)
    on_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for (device, _), same in alike.items():
        on_device[device].append(torch.cat(same).view(torch.uint8))
    reads = [_checksum_later(torch.cat(parts)) for parts in on_device.values()]
    return lambda: sum((read() for read in reads), strides) % 2**63


def _checksum_later(data: Tensor) -> Callable[[], int]:
    if not data.is_cpu:
        return read_later(checksum(data))
    code = zlib.crc32(data.numpy().data)
    return lambda: code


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
