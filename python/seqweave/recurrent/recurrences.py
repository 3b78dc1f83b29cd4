"""Recurrences for `scan`, each around the caller's kernel, with its parameters bound by `partial`.

Each calls the kernel once on a run, and later adds what the state before the run contributes.
Shapes: B batch, s tokens, C channels, H heads, G groups, K key width, V value width, N state width.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqweave.recurrent.summary import Summary

_CHUNK = 256  # tokens whose [C, N] decays exist at one time


def convolution(
    kernel: Callable[[Tensor], Tensor], reach: int, x: Tensor, resumes: bool
) -> Summary:
    """`kernel` maps [B, s, C] to [B, s, C'], and sees `reach` tokens back, or zeros at the start.

    The state is the last `reach` tokens.
    """
    out, length = kernel(x), x.shape[1]
    edge = min(reach, length)
    tail = F.pad(x[:, length - edge :], (0, 0, reach - edge, 0))
    shift = F.pad(torch.eye(reach, device=x.device)[edge:], (0, 0, 0, edge))

    def finish(before: Tensor | None) -> Tensor:
        if before is None or not reach:
            return out
        first = kernel(torch.cat([before.to(x.dtype), x[:, :edge]], 1))[:, reach:]
        return torch.cat([first, out[:, edge:]], 1)

    return Summary(tail, shift, finish, is_matrix=True)


def delta_rule(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    resumes: bool,
) -> Summary:
    """The gated delta rule or Kimi's, with a `kernel` that is called as flash-linear-attention's.

    The columns of the [B, H, K, V] state never mix. So K more columns, which start as the identity
    and are given zero values, end as the transition, and their output reads the state before.
    """
    run = partial(kernel, g=g, beta=beta, output_final_state=True)
    batch, _, heads, values = v.shape
    keys = k.shape[-1]
    if not resumes:
        whole, state = run(q, k, v, initial_state=None)
        return Summary(state, state.new_zeros(batch, heads, keys, keys), lambda _: whole, True)
    identity = torch.eye(keys, device=v.device, dtype=torch.promote_types(v.dtype, torch.float32))
    start = F.pad(identity, (values, 0)).repeat(batch, heads, 1, 1)
    wide, end = run(q, k, F.pad(v, (0, keys)), initial_state=start)

    def finish(before: Tensor | None) -> Tensor:
        out, reads = wide.split([values, keys], -1)
        assert before is not None
        # A copy, since the product would keep all of `wide` for the backward.
        reads = reads.transpose(1, 2).to(before.dtype).contiguous()
        return (out + (reads @ before).transpose(1, 2)).to(out.dtype)

    state, transition = end.split([values, keys], -1)
    return Summary(state, transition, finish, is_matrix=True)


def mamba2(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    A: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    resumes: bool,
) -> Summary:
    """`kernel(x, dt, A, B, C, return_final_states=True)` is as `mamba_chunk_scan_combined`.

    A is [H], x [B, s, H, V], B and C [B, s, G, N]. dt is [B, s, H], after its bias and softplus.
    """
    out, state = kernel(x, dt, A, B, C, return_final_states=True)
    decays = (dt.to(A.dtype).cumsum(1) * A).exp()

    def finish(before: Tensor | None) -> Tensor:
        if before is None:
            return out
        by_group = before.unflatten(1, (C.shape[2], -1))
        reads = torch.einsum("bsgn,bghvn->bsghv", C.to(before.dtype), by_group).flatten(2, 3)
        return (out + reads * decays[..., None]).to(out.dtype)

    return Summary(state, decays[:, -1, :, None, None], finish)


def mamba1(
    kernel: Callable[..., Tensor],
    A: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    resumes: bool,
) -> Summary:
    """`kernel(x, dt, A, B, C)` is as `selective_scan_fn`, with tokens last and no gate.

    A is [C, N], x [B, s, C], B and C [B, s, N]. dt is [B, s, C], after its bias and softplus.
    """
    out = kernel(x.mT, dt.to(x.dtype).mT, A, B.mT, C.mT).mT
    dt = dt.to(A.dtype)
    # selective_scan_fn gives its last state no gradient, so the state is worked out here.
    remaining = dt.flip(1).cumsum(1).flip(1)
    state = torch.stack(_in_chunks(_written, (A,), remaining - dt, dt * x, B)).sum(0)

    def finish(before: Tensor | None) -> Tensor:
        if before is None:
            return out
        reads = _in_chunks(_read, (A, before), dt.cumsum(1), C)
        return (out + torch.cat(reads, 1)).to(out.dtype)

    return Summary(state, (remaining[:, 0, :, None] * A).exp(), finish)


def _written(A: Tensor, remaining: Tensor, amounts: Tensor, B: Tensor) -> Tensor:
    return ((remaining[..., None] * A).exp() * amounts[..., None] * B[:, :, None]).sum(1)


def _read(A: Tensor, state: Tensor, elapsed: Tensor, C: Tensor) -> Tensor:
    return ((elapsed[..., None] * A).exp() * state[:, None] * C[:, :, None]).sum(-1)


def _in_chunks(
    function: Callable[..., Tensor], shared: tuple[Tensor, ...], *tokens: Tensor
) -> list[Tensor]:
    """Keeps nothing of [B, s, C, N] for the backward."""
    return [
        checkpoint(function, *shared, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(*(x.split(_CHUNK, 1) for x in tokens), strict=True)
    ]
