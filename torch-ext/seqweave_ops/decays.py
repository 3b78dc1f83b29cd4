"""What tokens write into a state that decays channel by channel, and what they read from it.

With `A` [C, N], `time` and `amount` [B, C, s], `mix` [B, N, s] and `state` [B, C, N], both are
derivatives of one sum, and so are all their gradients:

    sum of exp(time[b, c, t] * A[c, n]) * amount[b, c, t] * mix[b, n, t] * state[b, c, n]

The Triton kernel never holds tokens x channels x state. Its twin holds that for a few tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .backend import use_triton

TWIN_TOKENS = 256
BLOCK_CHANNELS, BLOCK_TOKENS = 32, 128


class Terms(NamedTuple):
    """Of the sum, or which of its derivatives are wanted, or those."""

    A: Any
    time: Any
    amount: Any
    mix: Any
    state: Any


def written(A: Tensor, time: Tensor, amount: Tensor, mix: Tensor) -> Tensor:
    """The state that these tokens leave, `time` after each."""
    return _derivative("state", Terms(A, time, amount, mix, None))


def read(A: Tensor, time: Tensor, mix: Tensor, state: Tensor) -> Tensor:
    """What each token reads of a state from `time` before."""
    return _derivative("amount", Terms(A, time, None, mix, state))


def _derivative(absent: str, terms: Terms) -> Tensor:
    if any(x is not None and unpack_dual(x).tangent is not None for x in terms):
        return getattr(derivatives_torch(terms, _only(absent)), absent)  # Forward mode follows it.
    return _Derivative.apply(absent, *terms)


def _only(absent: str) -> Terms:
    return Terms(*(name == absent for name in Terms._fields))


class _Derivative(torch.autograd.Function):
    """By the term that is absent. The sum is linear in it, so its gradient takes that place."""

    @staticmethod
    def forward(ctx: Any, absent: str, *terms: Tensor | None) -> Tensor:
        ctx.absent = absent
        ctx.save_for_backward(*terms)
        return getattr(derivatives(Terms(*terms), _only(absent)), absent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        terms = Terms(*ctx.saved_tensors)._replace(**{ctx.absent: grad})
        return None, *derivatives(terms, Terms(*ctx.needs_input_grad[1:]))


def derivatives(terms: Terms, wanted: Terms) -> Terms:
    """In at least float32. Under `create_graph` the twin runs, which autograd can follow."""
    dtype = torch.promote_types(terms.A.dtype, torch.float32)
    terms = Terms(*(x if x is None else x.to(dtype) for x in terms))
    is_fused = use_triton(terms.A.device) and terms.time.numel() and not torch.is_grad_enabled()
    with torch.autocast(terms.A.device.type, enabled=False):
        return (derivatives_triton if is_fused else derivatives_torch)(terms, wanted)


def derivatives_torch(terms: Terms, wanted: Terms) -> Terms:
    A, found = terms.A[..., None], Terms([], [], [], [], [])
    for start in range(0, max(1, terms.time.shape[-1]), TWIN_TOKENS):
        some = (..., slice(start, start + TWIN_TOKENS))
        time, mix = terms.time[some], terms.mix[some]
        amount: Any = None if terms.amount is None else terms.amount[some]
        decay = (time[:, :, None] * A).exp()
        mixed = decay * mix[:, None]
        if wanted.state:
            found.state.append((mixed * amount[:, :, None]).sum(-1))
        if terms.state is None:
            continue
        state = terms.state[..., None]
        reads = mixed * state
        if wanted.amount:
            found.amount.append(reads.sum(2))
        if wanted.time:
            found.time.append((reads * A).sum(2) * amount)
        if wanted.A:
            found.A.append((reads * (amount * time)[:, :, None]).sum((0, -1)))
        if wanted.mix:
            found.mix.append((decay * state * amount[:, :, None]).sum(1))
    of_time, of_amount, of_mix = (torch.cat(x, -1) if x else None for x in found[1:4])
    of_a, of_state = (sum(x) if x else None for x in (found.A, found.state))
    return Terms(of_a, of_time, of_amount, of_mix, of_state)


def derivatives_triton(terms: Terms, wanted: Terms) -> Terms:
    from .decays_kernel import derivatives_kernel

    (batch, channels, tokens), width = terms.time.shape, terms.A.shape[1]
    across, along = -(-channels // BLOCK_CHANNELS), -(-tokens // BLOCK_TOKENS)
    # Each block has its own place for what is summed over blocks, so the bits repeat.
    by_block, by_token = (batch, along, width, channels), (batch, channels, tokens)
    shapes = by_block, by_token, by_token, (batch, across, width, tokens), by_block
    out = Terms(*(terms.A.new_empty(x) if w else None for x, w in zip(shapes, wanted, strict=True)))
    inputs = (x if x is None else x.contiguous() for x in terms)
    with torch.cuda.device(terms.A.device if terms.A.is_cuda else -1):
        derivatives_kernel[(batch * across * along,)](
            *inputs, *out, channels, tokens, width, BLOCK_CHANNELS, BLOCK_TOKENS, num_warps=4
        )
    return out._replace(
        A=out.A.sum((0, 1)).mT if wanted.A else None,
        mix=out.mix.sum(1) if wanted.mix else None,
        state=out.state.sum(1).mT if wanted.state else None,
    )
