"""Recurrences for `scan`, each around the caller's kernel, with its parameters bound by `partial`.

Each calls the kernel on a whole run, and later adds what the state before the run contributes to
its first document. `lengths` are those of the run's documents, and its state is needed only if it
`continues`.
Shapes: B batch, s tokens, C channels, H heads, G groups, K key width, V value width, N state width.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.recurrent.packing import Gaps, Lengths, Pair, added_to_first, over_documents
from seqweave.recurrent.summary import Summary
from seqweave_ops import decays

_LONGEST_STEP = 2.0**40  # Mamba 1 forgets all in it. A longer one could overflow in backward.
_FORGOTTEN = -750.0  # exp gives 0 in any dtype


def convolution(
    kernel: Callable[[Tensor], Tensor],
    reach: int,
    x: Tensor,
    resumes: bool,
    lengths: Lengths = (),
    continues: bool = True,
) -> Summary:
    """`kernel` maps [B, s, C] to [B, s, C'], and sees `reach` tokens back, or zeros at the start.

    The state is the last `reach` tokens.
    """
    gaps = Gaps(lengths or (x.shape[1],), reach, x.device)
    x = gaps.opened(x, 1)
    out, length = kernel(x), x.shape[1]
    edge = min(reach, length)
    tail = F.pad(x[:, length - edge :], (0, 0, reach - edge, 0))
    shift = F.pad(torch.eye(reach, device=x.device)[edge:], (0, 0, 0, edge))

    def finish(before: Tensor | None) -> Tensor:
        if before is None or not reach:
            return gaps.closed(out, 1)
        first = kernel(torch.cat([before.to(x.dtype), x[:, :edge]], 1))[:, reach:]
        return gaps.closed(torch.cat([first, out[:, edge:]], 1), 1)

    return Summary(tail, shift, finish, is_matrix=True, reach=reach)


def delta_rule(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    resumes: bool,
    lengths: Lengths = (),
    continues: bool = True,
) -> Summary:
    """The gated delta rule or Kimi's, with a `kernel` that is called as flash-linear-attention's.

    The columns of the [B, H, K, V] state never mix. So K more columns, which start as the identity
    and are given zero values, end as the transition, and their output reads the state before.
    """
    (batch, length, heads, values), keys = v.shape, k.shape[-1]
    lengths, exact = lengths or (length,), torch.promote_types(v.dtype, torch.float32)
    transition = v.new_zeros((), dtype=exact).expand(batch, heads, keys, keys)

    def run(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, **given: Any) -> Pair:
        options = {"initial_state": None, "output_final_state": continues} | given
        return kernel(q, k, v, g=g, beta=beta, **options)

    # The columns take a call of their own where that keeps both calls on the fastest kernel.
    is_apart = not resumes or len(lengths) > 1 or _has_kernel_for_just(keys, values, v.device)
    if is_apart:
        out, state = over_documents(kernel, "cu_seqlens", run, [v, q, k, g, beta], lengths)
    if resumes:
        riding = 0 if is_apart else values
        first = [x[:, : lengths[0]] for x in (v[..., :riding], q, k, g, beta)]
        identity = F.pad(torch.eye(keys, device=v.device, dtype=exact), (riding, 0))
        start = identity.repeat(batch, heads, 1, 1)
        wide, end = run(F.pad(first[0], (0, keys)), *first[1:], initial_state=start)
        if continues:
            transition = end[..., riding:]
        if not is_apart:
            out, state = wide[..., :values], end[..., :values] if continues else None

    def finish(before: Tensor | None) -> Tensor:
        if before is None:
            return out
        # A copy, since the product would keep all of `wide` for the backward.
        reads = wide[..., riding:].transpose(1, 2).to(before.dtype).contiguous()
        return added_to_first(out, (reads @ before).transpose(1, 2))

    if not continues:
        state = transition.new_zeros(()).expand(batch, heads, keys, values)
    return Summary(state.to(exact), transition.to(exact), finish, is_matrix=True)


@cache
def _has_kernel_for_just(keys: int, values: int, device: torch.device) -> bool:
    """flash-linear-attention hands heads of 128, and no others, to FlashQLA."""
    return keys == values == 128 and device.type == "cuda" and find_spec("flash_qla") is not None


def mamba2(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    A: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    resumes: bool,
    lengths: Lengths = (),
    continues: bool = True,
) -> Summary:
    """`kernel(x, dt, A, B, C, return_final_states=True)` is as `mamba_chunk_scan_combined`.

    A is [H], x [B, s, H, V], B and C [B, s, G, N]. dt is [B, s, H], after its bias and softplus.
    """

    def run(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, **marks: Tensor) -> Pair:
        return kernel(x, dt, A, B, C, return_final_states=True, **marks)

    lengths = lengths or (x.shape[1],)
    out, state = over_documents(kernel, "seq_idx", run, [x, dt, B, C], lengths)
    # A GPU sums in parallel only along the last dimension.
    left = (dt[:, : lengths[0]].mT.to(A.dtype).cumsum(-1).mT * A).exp()

    def finish(before: Tensor | None) -> Tensor:
        if before is None:
            return out
        by_group, first = before.unflatten(1, (C.shape[2], -1)), C[:, : lengths[0]]
        reads = torch.einsum("bsgn,bghvn->bsghv", first.to(before.dtype), by_group).flatten(2, 3)
        return added_to_first(out, reads * left[..., None])

    return Summary(state, left[:, -1, :, None, None], finish)


def mamba1(
    kernel: Callable[..., Tensor],
    A: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    resumes: bool,
    lengths: Lengths = (),
    continues: bool = True,
) -> Summary:
    """`kernel(x, dt, A, B, C)` is as `selective_scan_fn`, with tokens last and no gate.

    A is [C, N], x [B, s, C], B and C [B, s, N]. dt is [B, s, C], after its bias and softplus.
    """
    lengths = lengths or (x.shape[1],)
    step = min(_LONGEST_STEP, torch.finfo(x.dtype).max)
    # The kernel knows no documents, so a token between them takes a step that leaves no state.
    forgets = len(lengths) == 1 or bool((A * step < _FORGOTTEN).all())
    gaps = Gaps(lengths, int(forgets), x.device)

    def run(x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Pair:
        x, B, C = (gaps.opened(y.mT, 2) for y in (x, B, C))
        return gaps.closed(kernel(x, gaps.opened(dt.to(x.dtype).mT, 2, step), A, B, C), 2).mT, None

    out = (run(x, dt, B, C) if forgets else over_documents(run, "", run, [x, dt, B, C], lengths))[0]
    x, dt, B, C = x.mT, dt.mT.to(A.dtype), B.mT, C.mT
    state = A.new_zeros(()).expand(len(x), *A.shape)
    if continues:  # selective_scan_fn gives its last state no gradient, so it is worked out here.
        steps, last = dt[..., -lengths[-1] :], slice(-lengths[-1], None)
        remaining = steps.flip(-1).cumsum(-1).flip(-1) - steps
        state = decays.written(A, remaining, steps * x[..., last], B[..., last])

    def finish(before: Tensor | None) -> Tensor:
        if before is None:
            return out
        elapsed = dt[..., : lengths[0]].cumsum(-1)
        return added_to_first(out, decays.read(A, elapsed, C[..., : lengths[0]], before).mT)

    return Summary(state, (dt.sum(-1, keepdim=True) * A).exp(), finish)
