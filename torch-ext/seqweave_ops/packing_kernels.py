"""The Triton kernels behind `pack` and `unpack`. Importing this module imports Triton.

A head vector is the `width` values of one (row, batch, head). A program moves one tile: a few
whole head vectors of one tensor in one block. Tiles are numbered block by block, and q, k, v
within a block, so one launch serves several blocks with no idle program.

Blocks and strides arrive as tagged scalars (see `packing.py`), never as a table in memory.
"""

# Triton reads annotations as kernel types, so only constexpr parameters carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from . import layout, packing

MIN_SCALE = tl.constexpr(layout.MIN_SCALE)
ALIGNMENT = tl.constexpr(layout.ALIGNMENT)
BLOCKS_PER_LAUNCH = tl.constexpr(packing.BLOCKS_PER_LAUNCH)
TILE_BITS = tl.constexpr(packing.TILE_BITS)
OFFSET_BITS = tl.constexpr(packing.OFFSET_BITS)
ROW_BITS = tl.constexpr(packing.ROW_BITS)
HEAD_BITS = tl.constexpr(packing.HEAD_BITS)
STRIDE_BITS = tl.constexpr(packing.STRIDE_BITS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit(do_not_specialize=["batch"])
def pack_kernel(
    buffer,
    scales,  # the buffer as fp32, or None if it is not scaled
    tensors,
    strides,  # four for each tensor
    blocks,  # three words for each block
    batch,
    UNITS: tl.constexpr,  # for each tensor: what its strides count in; 0 if the last is not 1
    WIDTHS: tl.constexpr,  # for each tensor: its head width; 0 if it does not travel
    VECTORS: tl.constexpr,  # for each tensor: its tile's height
    COLUMNS: tl.constexpr,  # for each tensor: its tile's width
    BUFFER_UNIT: tl.constexpr,  # what block offsets count in
    PEAK: tl.constexpr,  # what scaling makes of a vector's largest magnitude
):
    tile, block = _find_block(blocks, BUFFER_UNIT)
    for i in tl.static_range(3):
        if WIDTHS[i] > 0:
            tiles = tl.cdiv(_vector_count(block, batch, i), VECTORS[i])
            if (tile >= 0) & (tile < tiles):
                live, token, head = _tile_vectors(tile, block, batch, i, VECTORS[i])
                source, step = _in_tensor(tensors, strides, block, batch, token, head, i, UNITS)
                target = _in_buffer(buffer, block, token, head, i, WIDTHS)
                if scales is not None:
                    scale = _scale(source, step, live, WIDTHS[i], COLUMNS[i])
                    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)[:, None]
                for start in range(0, WIDTHS[i], COLUMNS[i]):
                    column = start + tl.arange(0, COLUMNS[i])[None, :]
                    mask = live[:, None] & (column < WIDTHS[i])
                    values = tl.load(source + column * step, mask)
                    if scales is not None:
                        values = _convert(values, tl.float32) * inverse * PEAK
                    tl.store(target + column, _convert(values, buffer.dtype.element_ty), mask)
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
                target, step = _in_tensor(tensors, strides, block, batch, token, head, i, UNITS)
                if scales is not None:
                    slot = _in_scales(scales, buffer, block, batch, token, head, i, WIDTHS)
                    scale = tl.load(slot, live)[:, None]
                for start in range(0, WIDTHS[i], COLUMNS[i]):
                    column = start + tl.arange(0, COLUMNS[i])[None, :]
                    mask = live[:, None] & (column < WIDTHS[i])
                    values = tl.load(source + column, mask)
                    if scales is not None:
                        values = _convert(values, tl.float32) * (1.0 / PEAK) * scale
                    address = target + column * step
                    if ADD[i]:
                        values = _sum(tl.load(address, mask), values)
                    tl.store(address, _convert(values, address.dtype.element_ty), mask)
            tile -= tiles


@triton.jit
def _field(word, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """BITS bits of a tagged word, whose own bit 0 is the tag."""
    return (word >> (SHIFT + 1)) & (2**BITS - 1)


@triton.jit
def _find_block(blocks, BUFFER_UNIT: tl.constexpr):
    """This program's tile within its block, and the block.

    The block is (buffer offset, first row, rows, first head of q, k, v, heads of q, k, v).
    """
    program = tl.program_id(0)
    place, rows, heads = blocks[0], blocks[1], blocks[2]
    for i in tl.static_range(1, BLOCKS_PER_LAUNCH):
        reached = program >= _field(blocks[3 * i], 0, TILE_BITS).to(tl.int32)
        place = tl.where(reached, blocks[3 * i], place)
        rows = tl.where(reached, blocks[3 * i + 1], rows)
        heads = tl.where(reached, blocks[3 * i + 2], heads)
    first_q = _field(heads, 0, HEAD_BITS).to(tl.int32)
    q_heads = _field(heads, HEAD_BITS, HEAD_BITS).to(tl.int32)
    first_kv = _field(heads, 2 * HEAD_BITS, HEAD_BITS).to(tl.int32)
    kv_heads = _field(heads, 3 * HEAD_BITS, HEAD_BITS).to(tl.int32)
    return program - _field(place, 0, TILE_BITS).to(tl.int32), (
        _field(place, TILE_BITS, OFFSET_BITS) * BUFFER_UNIT,
        _field(rows, 0, ROW_BITS).to(tl.int32),
        _field(rows, ROW_BITS, ROW_BITS).to(tl.int32),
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
def _in_tensor(
    tensors, strides, block, batch, token, head, TENSOR: tl.constexpr, UNITS: tl.constexpr
):
    """Where the vectors start in their tensor, as a column, and the step along each."""
    _, first_row, _, first_head, _ = block
    row = token // batch.to(tl.uint32)
    sample = token - row * batch.to(tl.uint32)
    offset = (
        sample.to(tl.int64) * _field(strides[4 * TENSOR], 0, STRIDE_BITS)
        + (first_row.to(tl.uint32) + row).to(tl.int64)
        * _field(strides[4 * TENSOR + 1], 0, STRIDE_BITS)
        + (first_head[TENSOR] + head).to(tl.int64) * _field(strides[4 * TENSOR + 2], 0, STRIDE_BITS)
    )
    if UNITS[TENSOR] > 0:
        # Multiplying by a constant proves the alignment that wide accesses need.
        offset *= UNITS[TENSOR]
        step = 1
    else:
        step = _field(strides[4 * TENSOR + 3], 0, STRIDE_BITS)
    return tensors[TENSOR] + offset[:, None], step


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
def _scale(source, step, live, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Each vector's largest magnitude, at least MIN_SCALE; NaN if it holds an Inf or a NaN."""
    # Magnitudes order as their bits do, and unlike a float maximum that keeps NaNs.
    largest = tl.zeros(live.shape, tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (column < WIDTH)
        values = _convert(tl.load(source + column * step, mask), tl.float32)
        bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.maximum(largest, tl.max(tl.where(mask, bits, 0), 1))
    scale = tl.maximum(largest.to(tl.float32, bitcast=True), MIN_SCALE)
    return tl.where(largest < 0x7F800000, scale, float("nan"))


@triton.jit
def _sum(a, b):
    wide: tl.constexpr = (
        tl.float64 if a.dtype == tl.float64 or b.dtype == tl.float64 else tl.float32
    )
    return _convert(a, wide) + _convert(b, wide)


@triton.jit
def _convert(x, DTYPE: tl.constexpr):
    """`x.to(DTYPE)` as torch rounds it. uint8 stands for e4m3 on devices with no cast for it."""
    if x.dtype != DTYPE:
        x = _from_float32(_to_float32(x), DTYPE)
    return x


@triton.jit
def _to_float32(x):
    if x.dtype == tl.uint8:
        # An e4m3's bits, moved to their places in an fp16, are its value over 256, subnormals
        # included. Its NaN needs no case, since that vector's scale is NaN too.
        bits = x.to(tl.uint16)
        bits = ((bits + (bits & 0x80)) << 7).to(tl.uint16)
        wide = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def _from_float32(x, DTYPE: tl.constexpr):
    if tl.uint8 == DTYPE:
        # In a sum with 2^(e + 20), the adder rounds a magnitude of exponent e to e4m3's three
        # fraction bits, and leaves it in the low bits. Subnormals share the exponent -6.
        bits = x.to(tl.uint32, bitcast=True)
        exponent = tl.maximum(bits & 0x7F800000, (127 - 6) << 23)
        rounder = (exponent + (20 << 23)).to(tl.float32, bitcast=True)
        steps = (tl.abs(x) + rounder).to(tl.uint32, bitcast=True) & 0xFF
        code = tl.minimum((exponent >> 20) - ((127 - 6) << 3) + steps, 0x7F)
        narrow = (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter's own cast does not round to the nearest even.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        narrow = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = x.to(DTYPE)
    return narrow
