"""What all the Triton kernels share: tagged words, addresses in strided tensors, and casts."""

# Triton reads annotations as kernel types, so only constexpr parameters carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from . import words

STRIDE_BITS = tl.constexpr(words.STRIDE_BITS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def field(word, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """BITS bits of a tagged word, whose own bit 0 is the tag."""
    return (word >> (SHIFT + 1)) & (2**BITS - 1)


@triton.jit
def position(token, head, batch, first_row, first_head):
    """The sample, row and head of vectors whose token is row * batch + sample."""
    row = token // batch.to(tl.uint32)
    return token - row * batch.to(tl.uint32), first_row + row.to(tl.int32), first_head + head


@triton.jit
def in_tensor(tensors, strides, at, TENSOR: tl.constexpr, UNITS: tl.constexpr):
    """Where the vectors at a `position` start in their tensor, as a column, and the step along."""
    sample, row, head = at
    offset = (
        sample.to(tl.int64) * field(strides[4 * TENSOR], 0, STRIDE_BITS)
        + row.to(tl.uint32).to(tl.int64) * field(strides[4 * TENSOR + 1], 0, STRIDE_BITS)
        + head.to(tl.int64) * field(strides[4 * TENSOR + 2], 0, STRIDE_BITS)
    )
    if UNITS[TENSOR] > 0:
        # Multiplying by a constant proves the alignment that wide accesses need.
        offset *= UNITS[TENSOR]
        step = 1
    else:
        step = field(strides[4 * TENSOR + 3], 0, STRIDE_BITS)
    return tensors[TENSOR] + offset[:, None], step


@triton.jit
def convert(x, DTYPE: tl.constexpr):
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
