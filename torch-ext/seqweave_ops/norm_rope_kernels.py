"""The Triton side of `norm_rope`. Importing this module imports Triton.

A tile is a few whole head vectors, or all of one token's where the norm spans them. `transform`,
EPS, PAIRS and INTERLEAVED are what `norm_rope.kernel_arguments` gives.
"""

# Triton reads annotations as kernel types, so only constexpr parameters carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from .kernel_parts import STRIDE_BITS, convert, field, in_tensor, position


@triton.jit
def transformed(
    source,
    step,
    live,
    column,
    at,
    batch,
    transform,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The vectors that start at `source`, normed and rotated. The pack kernel calls this."""
    weight, inverse_rms = transform[0], transform[1]
    wide: tl.constexpr = tl.float64 if source.dtype.element_ty == tl.float64 else tl.float32
    sample, row, head = at
    mask = live[:, None] & (column < WIDTH)
    values = _load(source + column * step, mask, wide)
    if weight is not None:
        if inverse_rms is None:
            factor = _inverse_rms(values, live, WIDTH, EPS, False)
        else:
            factor = tl.load(inverse_rms + (row * batch + sample), live, 0.0)[:, None]
        weights = _weights_of(weight, head, WIDTH, inverse_rms is not None)
        values = values * factor * _load(weights + column, mask, wide)
    if PAIRS > 0:
        partners = values
        if not INTERLEAVED:
            other, rotates = _partner(column, live, PAIRS)
            partners = _load(source + other * step, rotates, wide)
            if weight is not None:
                partners = partners * factor * _load(weights + other, rotates, wide)
        values = _rotated(values, partners, live, column, at, transform, PAIRS, INTERLEAVED, 1)
    return values


@triton.jit(do_not_specialize=["batch", "tokens"])
def statistics_kernel(
    tensors,  # x alone
    strides,
    batch,
    tokens,
    inverse_rms,
    UNITS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
):
    token = tl.program_id(0)
    live, at = _tile(token, batch, tokens, HEADS, VECTORS, True)
    source, step = in_tensor(tensors, strides, at, 0, UNITS)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = live[:, None] & (column < WIDTH)
    values = _load(source + column * step, mask, inverse_rms.dtype.element_ty)
    tl.store(inverse_rms + token, tl.rsqrt(tl.sum(values * values) / (HEADS * WIDTH) + EPS))


@triton.jit(do_not_specialize=["batch", "tokens"])
def backward_kernel(
    tensors,  # the gradient of the result, x or None, and room for the gradient of x
    strides,
    batch,
    tokens,
    transform,
    weight_sums,  # a row for each program's share of the weight's gradient, or None
    UNITS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ACROSS: tl.constexpr,  # whether the norm spans the heads
):
    weight = transform[0]
    wide: tl.constexpr = tl.float64 if tensors[2].dtype.element_ty == tl.float64 else tl.float32
    CHANNELS: tl.constexpr = HEADS * WIDTH if ACROSS else WIDTH
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((VECTORS, COLUMNS), wide)
    tile = tl.program_id(0)
    while tile < (tokens if ACROSS else tl.cdiv(tokens * HEADS, VECTORS)):
        live, at = _tile(tile, batch, tokens, HEADS, VECTORS, ACROSS)
        mask = live[:, None] & (column < WIDTH)
        source, step = in_tensor(tensors, strides, at, 0, UNITS)
        grads = _load(source + column * step, mask, wide)
        if PAIRS > 0:
            partners = grads
            if not INTERLEAVED:
                other, rotates = _partner(column, live, PAIRS)
                partners = _load(source + other * step, rotates, wide)
            grads = _rotated(grads, partners, live, column, at, transform, PAIRS, INTERLEAVED, -1)
        if weight is not None:
            x, x_step = in_tensor(tensors, strides, at, 1, UNITS)
            normed = _load(x + column * x_step, mask, wide)
            factor = _inverse_rms(normed, live, CHANNELS, EPS, ACROSS)
            normed *= factor
            total += grads * normed
            grads *= _load(_weights_of(weight, at[2], WIDTH, ACROSS) + column, mask, wide)
            grads = (grads - normed * _mean(grads * normed, CHANNELS, ACROSS)) * factor
        target, target_step = in_tensor(tensors, strides, at, 2, UNITS)
        tl.store(target + column * target_step, convert(grads, target.dtype.element_ty), mask)
        tile += tl.num_programs(0)
    if weight_sums is not None:
        sums = weight_sums + tl.program_id(0) * CHANNELS + column
        if ACROSS:
            head = tl.arange(0, VECTORS)[:, None]
            tl.store(sums + head * WIDTH, total, (head < HEADS) & (column < WIDTH))
        else:
            tl.store(sums, tl.sum(total, 0, keep_dims=True), column < WIDTH)


@triton.jit
def _tile(tile, batch, tokens, HEADS: tl.constexpr, VECTORS: tl.constexpr, ACROSS: tl.constexpr):
    """Which of the tile's vectors exist, and their position."""
    if ACROSS:
        head = tl.arange(0, VECTORS)
        token, live = tl.full((VECTORS,), 0, tl.int32) + tile, head < HEADS
    else:
        vector = tile * VECTORS + tl.arange(0, VECTORS)
        token, head = vector // HEADS, vector % HEADS
        live = token < tokens
    return live, position(token.to(tl.uint32), head, batch, 0, 0)


@triton.jit
def _load(address, mask, DTYPE: tl.constexpr):
    return convert(tl.load(address, mask, 0.0), DTYPE)


@triton.jit
def _weights_of(weight, head, WIDTH: tl.constexpr, ACROSS: tl.constexpr):
    # Even a weight that all heads share is read once a vector, so that it arrives in the tile's
    # own layout.
    return weight + head[:, None] * (WIDTH if ACROSS else 0)


@triton.jit
def _mean(values, CHANNELS: tl.constexpr, ACROSS: tl.constexpr):
    return (tl.sum(values) if ACROSS else tl.sum(values, 1, keep_dims=True)) / CHANNELS


@triton.jit
def _inverse_rms(values, live, CHANNELS: tl.constexpr, EPS: tl.constexpr, ACROSS: tl.constexpr):
    """As a column. Vectors past the end get 0, where an eps of 0 would give them infinity."""
    return tl.where(live[:, None], tl.rsqrt(_mean(values * values, CHANNELS, ACROSS) + EPS), 0.0)


@triton.jit
def _partner(column, live, PAIRS: tl.constexpr):
    """The column that each pairs with in a half-split rotation, and which of them rotate.

    Partners are read again, from the cache, since they belong to other threads.
    """
    other = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    return other, live[:, None] & (column < 2 * PAIRS)


@triton.jit
def _rotated(
    values,
    partners,
    live,
    column,
    at,
    transform,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIRECTION: tl.constexpr,
):
    """A DIRECTION of -1 is the adjoint. Only a half-split rotation reads `partners`."""
    VECTORS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    sample, row, _ = at
    start = (sample.to(tl.int64) * field(transform[4], 0, STRIDE_BITS) + row)[:, None] * PAIRS
    if INTERLEAVED:
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        mask = live[:, None] & (pair < PAIRS)
    else:
        pair = tl.where(column < PAIRS, column, column - PAIRS)
        mask = live[:, None] & (column < 2 * PAIRS)
    cos = tl.load(transform[2] + start + pair, mask, 0.0)
    sin = tl.load(transform[3] + start + pair, mask, 0.0) * DIRECTION
    if INTERLEAVED:
        a, b = tl.split(tl.reshape(values, (VECTORS, COLUMNS // 2, 2)))
        turned = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (VECTORS, COLUMNS))
    else:
        turned = values * cos + partners * tl.where(column < PAIRS, -sin, sin)
    return tl.where(column < 2 * PAIRS, turned, values)
