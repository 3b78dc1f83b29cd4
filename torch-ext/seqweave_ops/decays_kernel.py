"""The Triton kernel of `decays`. A program takes a block of channels and tokens."""

import triton
import triton.language as tl


@triton.jit
def derivatives_kernel(
    A_ptr,
    time_ptr,
    amount_ptr,
    mix_ptr,
    state_ptr,
    d_A_ptr,
    d_time_ptr,
    d_amount_ptr,
    d_mix_ptr,
    d_state_ptr,
    channels,
    tokens,
    WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    across, along = tl.cdiv(channels, BLOCK_CHANNELS), tl.cdiv(tokens, BLOCK_TOKENS)
    program = tl.program_id(0).to(tl.int64)
    sample, row, column = program // (across * along), program // along % across, program % along
    c = row * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    t = column * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    has_c, has_t = c < channels, t < tokens
    at = (sample * channels + c[:, None]) * tokens + t[None, :]
    inside = has_c[:, None] & has_t[None, :]

    time = tl.load(time_ptr + at, inside, 0.0)
    if amount_ptr is not None:
        amount = tl.load(amount_ptr + at, inside, 0.0)
    d_amount, d_time = tl.zeros_like(time), tl.zeros_like(time)
    for n in range(WIDTH):
        A = tl.load(A_ptr + c * WIDTH + n, has_c, 0.0)[:, None]
        decay = tl.exp(time * A)
        mixed = decay * tl.load(mix_ptr + (sample * WIDTH + n) * tokens + t, has_t, 0.0)[None, :]
        of_block = ((sample * along + column) * WIDTH + n) * channels + c
        if d_state_ptr is not None:
            tl.store(d_state_ptr + of_block, tl.sum(mixed * amount, 1), has_c)
        if state_ptr is not None:
            state = tl.load(state_ptr + (sample * channels + c) * WIDTH + n, has_c, 0.0)[:, None]
            reads = mixed * state
            d_amount += reads
            d_time += reads * A
            if d_A_ptr is not None:
                tl.store(d_A_ptr + of_block, tl.sum(reads * amount * time, 1), has_c)
            if d_mix_ptr is not None:
                of_row = ((sample * across + row) * WIDTH + n) * tokens + t
                tl.store(d_mix_ptr + of_row, tl.sum(decay * state * amount, 0), has_t)
    if d_amount_ptr is not None:
        tl.store(d_amount_ptr + at, d_amount, inside)
    if d_time_ptr is not None:
        tl.store(d_time_ptr + at, d_time * amount, inside)
