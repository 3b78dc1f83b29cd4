"""The Triton kernels behind `pack` and `unpack`. Importing this module imports Triton.

A head vector is the `width` values of one (row, batch, head). A program moves one tile: a few
whole head vectors of one tensor in one block. Tiles are numbered block by block, and q, k, v
within a block, so one launch serves several blocks with no idle program.

Blocks and strides arrive as tagged scalars (see `words.py`), never as a table in memory.
"""

# Triton reads annotations as kernel types, so only constexpr parameters carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from . import layout, words
from .kernel_parts import convert, field, in_tensor, position
from .norm_rope_kernels import transformed

MIN_SCALE = tl.constexpr(layout.MIN_SCALE)
ALIGNMENT = tl.constexpr(layout.ALIGNMENT)
BLOCKS_PER_LAUNCH = tl.constexpr(words.BLOCKS_PER_LAUNCH)
TILE_BITS = tl.constexpr(words.TILE_BITS)
OFFSET_BITS = tl.constexpr(words.OFFSET_BITS)
ROW_BITS = tl.constexpr(words.ROW_BITS)
HEAD_BITS = tl.constexpr(words.HEAD_BITS)


@triton.jit(do_not_specialize=["batch"])
def pack_kernel(
    buffer,
    scales,  # the buffer as fp32, or None if it is not scaled
    tensors,
    strides,  # four for each tensor
    blocks,  # three words for each block
    batch,
    q_transform,  # not one tuple of both: Triton 3.6 fails on a None nested that deep
    k_transform,
    UNITS: tl.constexpr,  # for each tensor: what its strides count in; 0 if the last is not 1
    WIDTHS: tl.constexpr,  # for each tensor: its head width; 0 if it does not travel
    VECTORS: tl.constexpr,  # for each tensor: its tile's height
    COLUMNS: tl.constexpr,  # for each tensor: its tile's width
    BUFFER_UNIT: tl.constexpr,  # what block offsets count in
    PEAK: tl.constexpr,  # what scaling makes of a vector's largest magnitude
    TRANSFORMED: tl.constexpr,  # for each tensor: whether a transform applies to it
    EPS: tl.constexpr,  # for each tensor, as are the next two; see `norm_rope.kernel_arguments`
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    tile, block = _find_block(blocks, BUFFER_UNIT)
    for i in tl.static_range(3):
        if WIDTHS[i] > 0:
            tiles = tl.cdiv(_vector_count(block, batch, i), VECTORS[i])
            if (tile >= 0) & (tile < tiles):
                live, token, head = _tile_vectors(tile, block, batch, i, VECTORS[i])
                at = _position(block, batch, token, head, i)
                source, step = in_tensor(tensors, strides, at, i, UNITS)
                target = _in_buffer(buffer, block, token, head, i, WIDTHS)
                if not TRANSFORMED[i]:
                    scale = _copy(source, step, target, live, WIDTHS[i], COLUMNS[i], PEAK)
                else:
                    column = tl.arange(0, COLUMNS[i])[None, :]
                    mask = live[:, None] & (column < WIDTHS[i])
                    values = transformed(
                        source,
                        step,
                        live,
                        column,
                        at,
                        batch,
                        q_transform if i == 0 else k_transform,
                        EPS[i],
                        PAIRS[i],
                        INTERLEAVED[i],
                        WIDTHS[i],
                    )
                    scale = _scale(_largest(values, mask))  # unless scaled, dead code
                    _store(target + column, values, mask, scale, PEAK)
                if scales is not None:
                    slot = _in_scales(scales, buffer, block, batch, token, head, i, WIDTHS)
                    tl.store(slot, scale, live)
            tile -= tiles


@triton.jit(do_not_specialize=["batch"])
def unpack_kernel(
    buffer,
    scales,
    tensors,
    strides,
    blocks,
    batch,
    UNITS: tl.constexpr,
    WIDTHS: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUFFER_UNIT: tl.constexpr,
    PEAK: tl.constexpr,
    ADD: tl.constexpr,  # for each tensor: add to it, rather than overwrite it
):
    tile, block = _find_block(blocks, BUFFER_UNIT)
    for i in tl.static_range(3):
        if WIDTHS[i] > 0:
            tiles = tl.cdiv(_vector_count(block, batch, i), VECTORS[i])
            if (tile >= 0) & (tile < tiles):
                live, token, head = _tile_vectors(tile, block, batch, i, VECTORS[i])
                source = _in_buffer(buffer, block, token, head, i, WIDTHS)
                at = _position(block, batch, token, head, i)
                target, step = in_tensor(tensors, strides, at, i, UNITS)
                if scales is not None:
                    slot = _in_scales(scales, buffer, block, batch, token, head, i, WIDTHS)
                    scale = tl.load(slot, live)[:, None]
                for start in range(0, WIDTHS[i], COLUMNS[i]):
                    column = start + tl.arange(0, COLUMNS[i])[None, :]
                    mask = live[:, None] & (column < WIDTHS[i])
                    values = tl.load(source + column, mask)
                    if scales is not None:
                        values = convert(values, tl.float32) * (1.0 / PEAK) * scale
                    address = target + column * step
                    if ADD[i]:
                        values = _sum(tl.load(address, mask), values)
                    tl.store(address, convert(values, address.dtype.element_ty), mask)
            tile -= tiles


@triton.jit
def _find_block(blocks, BUFFER_UNIT: tl.constexpr):
    """This program's tile within its block, and the block.

    The block is (buffer offset, first row, rows, first head of q, k, v, heads of q, k, v).
    """
    program = tl.program_id(0)
    place, rows, heads = blocks[0], blocks[1], blocks[2]
    for i in tl.static_range(1, BLOCKS_PER_LAUNCH):
        reached = program >= field(blocks[3 * i], 0, TILE_BITS).to(tl.int32)
        place = tl.where(reached, blocks[3 * i], place)
        rows = tl.where(reached, blocks[3 * i + 1], rows)
        heads = tl.where(reached, blocks[3 * i + 2], heads)
    first_q = field(heads, 0, HEAD_BITS).to(tl.int32)
    q_heads = field(heads, HEAD_BITS, HEAD_BITS).to(tl.int32)
    first_kv = field(heads, 2 * HEAD_BITS, HEAD_BITS).to(tl.int32)
    kv_heads = field(heads, 3 * HEAD_BITS, HEAD_BITS).to(tl.int32)
    return program - field(place, 0, TILE_BITS).to(tl.int32), (
        field(place, TILE_BITS, OFFSET_BITS) * BUFFER_UNIT,
        field(rows, 0, ROW_BITS).to(tl.int32),
        field(rows, ROW_BITS, ROW_BITS).to(tl.int32),
        (first_q, first_kv, first_kv),
        (q_heads, kv_heads, kv_heads),
    )


@triton.jit
def _vector_count(block, batch, TENSOR: tl.constexpr):
    _, _, rows, _, heads = block
    return rows * batch * heads[TENSOR]


@triton.jit
def _tile_vectors(tile, block, batch, TENSOR: tl.constexpr, VECTORS: tl.constexpr):
    """Which of the tile's vectors exist, and their token (row * batch + sample) and head.

    Indices stay unsigned and 32 bits wide while they are divided, which is several times cheaper.
    """
    _, _, _, _, heads = block
    vector = tile * VECTORS + tl.arange(0, VECTORS)
    token = vector.to(tl.uint32) // heads[TENSOR].to(tl.uint32)
    head = vector - token.to(tl.int32) * heads[TENSOR]
    return vector < _vector_count(block, batch, TENSOR), token, head


@triton.jit
def _position(block, batch, token, head, TENSOR: tl.constexpr):
    _, first_row, _, first_head, _ = block
    return position(token, head, batch, first_row, first_head[TENSOR])


@triton.jit
def _span(block, TENSORS: tl.constexpr, WIDTHS: tl.constexpr):
    """The elements and the vectors that the first TENSORS tensors take in one token."""
    _, _, _, _, heads = block
    elements = tl.full((), 0, tl.int64)
    vectors = tl.full((), 0, tl.int64)
    for i in tl.static_range(TENSORS):
        if WIDTHS[i] > 0:
            elements += heads[i].to(tl.int64) * WIDTHS[i]
            vectors += heads[i]
    return elements, vectors


@triton.jit
def _in_buffer(buffer, block, token, head, TENSOR: tl.constexpr, WIDTHS: tl.constexpr):
    """Where the vectors start in the buffer, as a column."""
    offset, _, _, _, _ = block
    per_token, _ = _span(block, 3, WIDTHS)
    before, _ = _span(block, TENSOR, WIDTHS)
    within = token.to(tl.int64) * per_token + head.to(tl.int64) * WIDTHS[TENSOR]
    return buffer + (offset + before) + within[:, None]


@triton.jit
def _in_scales(
    scales, buffer, block, batch, token, head, TENSOR: tl.constexpr, WIDTHS: tl.constexpr
):
    """Where the vectors' scales lie: after the block's data, from the next aligned byte."""
    offset, _, rows, _, _ = block
    elements, per_token = _span(block, 3, WIDTHS)
    _, before = _span(block, TENSOR, WIDTHS)
    end = (offset + elements * rows * batch) * (buffer.dtype.element_ty.primitive_bitwidth // 8)
    first = (end + (ALIGNMENT - 1)) // ALIGNMENT * (ALIGNMENT // 4)
    return scales + (first + before) + token.to(tl.int64) * per_token + head


@triton.jit
def _copy(
    source, step, target, live, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PEAK: tl.constexpr
):
    """Move vectors into the buffer as they are, and give their scales if it has a PEAK."""
    largest = tl.zeros(live.shape, tl.int32)
    if PEAK is not None:
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = live[:, None] & (column < WIDTH)
            largest = tl.maximum(largest, _largest(tl.load(source + column * step, mask), mask))
    scale = _scale(largest)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (column < WIDTH)
        _store(target + column, tl.load(source + column * step, mask), mask, scale, PEAK)
    return scale


@triton.jit
def _store(target, values, mask, scale, PEAK: tl.constexpr):
    if PEAK is not None:
        inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        values = convert(values, tl.float32) * inverse[:, None] * PEAK
    tl.store(target, convert(values, target.dtype.element_ty), mask)


@triton.jit
def _largest(values, mask):
    """The bits of each vector's largest magnitude."""
    # Magnitudes order as their bits do, and unlike a float maximum that keeps NaNs.
    bits = convert(values, tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(tl.where(mask, bits, 0), 1)


@triton.jit
def _scale(largest):
    """Each vector's largest magnitude, at least MIN_SCALE; NaN if it holds an Inf or a NaN."""
    scale = tl.maximum(largest.to(tl.float32, bitcast=True), MIN_SCALE)
    return tl.where(largest < 0x7F800000, scale, float("nan"))


@triton.jit
def _sum(a, b):
    wide: tl.constexpr = (
        tl.float64 if a.dtype == tl.float64 or b.dtype == tl.float64 else tl.float32
    )
    return convert(a, wide) + convert(b, wide)
