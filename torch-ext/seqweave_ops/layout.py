"""Where each piece of q, k and v lies in a flat message buffer.

Blocks follow one another with no gaps. Each is token-major,

    [rows][batch][q heads * Dq | k heads * Dk | v heads * Dv]

so blocks of consecutive rows join into one that attention reads in place, through `views`.

A scaled block holds each head vector divided by its scale and times `SCALED_PEAK`. Its fp32
scales follow as [rows][batch][q heads | k heads | v heads]. Both parts are padded to 16 bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# What a vector's largest magnitude becomes. As a power of two it comes back exactly, so rounding
# never pushes a value past its own dtype's range.
SCALED_PEAK = {torch.float8_e4m3fn: 256.0, torch.float16: 32768.0}
# Smaller scales have no fp32 reciprocal.
MIN_SCALE = torch.finfo(torch.float32).tiny
# On the CPU, torch takes about as long to start an operator as a plain loop takes over so many.
FEW_ELEMENTS = 4096


class Block(NamedTuple):
    """A piece of the [B, s, heads, width] tensors. Ranges have step 1, and may be empty."""

    rows: range
    q_heads: range
    kv_heads: range


class BufferView(NamedTuple):
    """The arguments of `as_strided` for a part of a flat buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(self.shape, self.strides, buffer.storage_offset() + self.offset)


class Piece(NamedTuple):
    """What one block holds of one tensor."""

    tensor: int  # 0, 1, 2 for q, k, v
    row: int
    head: int
    data: BufferView
    scales: BufferView | None  # in the buffer viewed as fp32


class Layout:
    """The blocks of one message. Build it once, keep it, and do not change it.

    `widths` are the head widths of q, k and v, with 0 for a tensor that does not travel. `dtype`
    is the buffer's. `sizes` and `offsets` give each block's place in buffer elements, and
    `extents` the rows and heads that each tensor must have, or None where it is not touched.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        batch: int,
        widths: tuple[int, int, int],
        dtype: torch.dtype,
        scaled: bool = False,
    ) -> None:
        dtypes = tuple(SCALED_PEAK) if scaled else FLOAT_DTYPES
        if dtype not in dtypes:
            raise ValueError(f"with scaled={scaled} a buffer is one of {dtypes}, not {dtype}")
        if min(batch, *widths) < 0:
            raise ValueError(f"batch {batch} and widths {widths} must not be negative")
        self.blocks = tuple(blocks)
        self.batch = batch
        self.widths = widths
        self.dtype = dtype
        self.scaled = scaled

        sizes: list[int] = []
        offsets: list[int] = []
        pieces: list[Piece] = []
        self.numel = 0
        for block in self.blocks:
            if any(span and (span.step != 1 or span.start < 0) for span in block):
                raise ValueError(f"ranges must have step 1 and no negative index: {block}")
            size, block_pieces = self._place(block, self.numel)
            sizes.append(size)
            offsets.append(self.numel)
            pieces += block_pieces
            self.numel += size
        self.sizes = tuple(sizes)
        self.offsets = tuple(offsets)
        self.pieces = tuple(pieces)
        self.extents = tuple(_extent([p for p in pieces if p.tensor == i]) for i in range(3))
        self.has_small_pieces = not scaled and 0 < self.numel <= FEW_ELEMENTS * len(pieces)
        self.launches: dict[Any, Any] = {}  # the launchers' cache

    def _place(self, block: Block, offset: int) -> tuple[int, list[Piece]]:
        """The size and the pieces of a block that starts at `offset`."""
        lengths = len(block.rows), self.batch, len(block.q_heads), len(block.kv_heads)
        size, data = regions_of(*lengths, self.widths, offset)
        if size == 0:
            return 0, []
        scales: Sequence[BufferView | None] = (None, None, None)
        if self.scaled:
            itemsize = self.dtype.itemsize
            data_bytes = _padded(size * itemsize)
            one_each = [min(width, 1) for width in self.widths]
            count, scales = regions_of(*lengths, one_each, (offset * itemsize + data_bytes) // 4)
            size = (data_bytes + _padded(count * 4)) // itemsize
        heads = block.q_heads, block.kv_heads, block.kv_heads
        return size, [
            Piece(i, block.rows.start, heads[i].start, region, scales[i])
            for i, region in enumerate(data)
            if region is not None
        ]


def views(
    buffer: Tensor, regions: Sequence[BufferView | None]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """q, k and v as [B, rows, heads, width] views of an unscaled flat buffer."""
    (q, k, v), start = regions, buffer.storage_offset()
    return (
        None if q is None else buffer.as_strided(q.shape, q.strides, start + q.offset),
        None if k is None else buffer.as_strided(k.shape, k.strides, start + k.offset),
        None if v is None else buffer.as_strided(v.shape, v.strides, start + v.offset),
    )


def regions_of(
    rows: int, batch: int, q_heads: int, kv_heads: int, widths: Sequence[int], offset: int
) -> tuple[int, list[BufferView | None]]:
    """The element count of a token-major block at `offset`, and its q, k and v.

    A tensor with no width or no heads is None.
    """
    token = q_heads * widths[0] + kv_heads * (widths[1] + widths[2])
    regions: list[BufferView | None] = []
    for heads, width in zip((q_heads, kv_heads, kv_heads), widths, strict=True):
        region = BufferView((batch, rows, heads, width), (token, batch * token, width, 1), offset)
        regions.append(region if heads and width else None)
        offset += heads * width
    return rows * batch * token, regions


def _extent(pieces: list[Piece]) -> tuple[int, int] | None:
    if not pieces:
        return None
    return (
        max(piece.row + piece.data.shape[1] for piece in pieces),
        max(piece.head + piece.data.shape[2] for piece in pieces),
    )


def _padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
