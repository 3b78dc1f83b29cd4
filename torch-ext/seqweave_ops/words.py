"""Integers as kernel arguments whose values never cause a recompilation."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

# Triton compiles a kernel anew when an integer becomes 1, a multiple of 16 or wider than 32 bits,
# and in a tuple that cannot be switched off. A word with bits 0 and 62 set is always of one kind,
# and carries 61 bits between them.
TAG = 1 << 62 | 1
STRIDE_BITS = 61
BLOCKS_PER_LAUNCH = 8
TILE_BITS, OFFSET_BITS = 25, 36  # a block's first word: its first tile and its buffer offset
ROW_BITS = 30  # its second: first row and rows
HEAD_BITS = 15  # its third: first head and heads, of q and of k and v


def word(*fields: tuple[str, int, int]) -> int:
    """A tagged word of (name, value, bits) fields, the first lowest."""
    packed, shift = TAG, 1
    for name, value, bits in fields:
        check_fits(name, value, bits)
        packed |= value << shift
        shift += bits
    return packed


def check_fits(name: str, value: int, bits: int) -> None:
    if value >> bits:
        raise ValueError(
            f"too large for the pack kernels: the {name} is {value}, not below 2^{bits}"
        )


def stride_words(
    tensors: Sequence[Tensor | None], widths: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A unit for each [B, s, heads, width] tensor, and all their strides in those units."""
    units: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    for tensor, width in zip(tensors, widths, strict=True):
        unit, words = _stride_words((0, 0, 0, 0) if tensor is None else tensor.stride(), width)
        units += (unit,)
        strides += words
    return units, strides


@functools.lru_cache(maxsize=256)
def _stride_words(strides: tuple[int, ...], width: int) -> tuple[int, tuple[int, ...]]:
    """The elements that every head vector is aligned to (0 if not dense), and strides in those."""
    unit = math.gcd(8, width, *strides[:3]) if strides[3] == 1 else 0
    return unit, tuple(word(("stride", s // (unit or 1), STRIDE_BITS)) for s in strides)
