"""Attention from matrix products, a strip of rows at a time, for what no fused kernel takes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.attention.kernels.base import (
    ABILITIES,
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)
from seqweave.attention.lossy_sums import LARGE
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import with_autograd

# From a strip's scores and its rows to new scores, each of which follows only from its own.
Change = Callable[[Tensor, slice], Tensor]


class _Strip(NamedTuple):
    rows: slice
    keys: slice
    scores: Tensor  # [B, h, rows, keys]
    keep: Tensor | None  # dropout's factors
    slopes: Tensor | None  # of the soft cap and the change at each score, in backward


class Blockwise(Kernel):
    name = "sdpa (math)"
    abilities = ABILITIES - {"window", "grouped_heads", "packed_documents", "packed_bands"}

    def __init__(self, change: Change | None = None) -> None:
        self._change = change

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        q, k, v = _head_major(q, k, v)
        lse = q.new_empty(q.shape[:3])
        seed = int(torch.randint(2**62, (), device="cpu")) if options.dropout_p else 0
        for rows, keys, scores, keep, _ in _strips(q, k, options, seed, self._change):
            weights, peak, total = _exponentials(scores)
            lse[:, :, rows] = (peak + total.log()).squeeze(-1)
            weights = weights if keep is None else weights.mul_(keep)
            out[:, rows] = (weights @ v[:, :, keys]).div_(total).transpose(1, 2)
        return KernelResult(out, lse, memo=seed)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        assert result.lse is not None
        grad, q, k, v, out = _head_major(grad, q, k, v, result.out)
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        dmask = None
        if options.mask is not None and options.mask_grad:
            dmask = torch.zeros_like(options.mask, dtype=q.dtype)
        row_terms = (grad * out).sum(-1, keepdim=True)
        strips = _strips(q, k, options, result.memo, self._change, with_slopes=True)
        for rows, keys, scores, keep, slopes in strips:
            weights = _weights(scores, result.lse[:, :, rows, None], options.mask is not None)
            dweights = grad[:, :, rows] @ v[:, :, keys].mT
            dv[:, :, keys] += (weights if keep is None else weights * keep).mT @ grad[:, :, rows]
            dweights = dweights if keep is None else dweights.mul_(keep)
            dscores = dweights.sub_(row_terms[:, :, rows]).mul_(weights)
            if dmask is not None:
                part = _mask_strip(dmask, rows, keys)
                part += dscores.sum_to_size(part.shape)
            dscores = dscores if slopes is None else dscores.mul_(slopes)
            dq[:, :, rows] = dscores @ k[:, :, keys]
            dk[:, :, keys] += dscores.mT @ q[:, :, rows]
        dq, dk = dq.mul_(options.scale), dk.mul_(options.scale)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), dmask


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In place, less each row's peak; the peaks; and the rows' sums."""
    # The floors make a row that sees no key come out as zeros.
    peak = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(peak).exp_()
    return weights, peak, weights.sum(-1, keepdim=True).clamp_(min=1)


def _weights(scores: Tensor, lse: Tensor, is_biased: bool) -> Tensor:
    """In place. `lse` may cover more keys, and under a huge bias it has lost its sum."""
    if not is_biased:
        return scores.sub_(lse).exp_()
    weights, peak, total = _exponentials(scores)
    share = peak + total.log() - lse
    is_rounding = (lse.abs() > LARGE) & (share.abs() <= 8 * torch.finfo(lse.dtype).eps * lse.abs())
    return weights.mul_(share.masked_fill_(is_rounding, 0).exp_().div_(total))


def _changed(
    change: Change, scores: Tensor, rows: slice, slopes: Tensor | None, with_slopes: bool
) -> tuple[Tensor, Tensor | None]:
    if not with_slopes:
        return change(scores, rows), None
    with with_autograd():
        changed = change(scores.requires_grad_().clone(), rows)
        own = torch.zeros_like(scores)
        if changed.requires_grad:
            (own,) = torch.autograd.grad(changed, scores, torch.ones_like(changed))
    own = own.masked_fill(changed == -torch.inf, 0)
    return changed.detach(), own if slopes is None else own * slopes


def _head_major(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).to(at_least_fp32(x.dtype)).contiguous() for x in tensors]


def _mask_strip(mask: Tensor, rows: slice, keys: slice) -> Tensor:
    return mask[:, :, rows if mask.shape[2] > 1 else slice(None), keys]


def _strips(
    q: Tensor,
    k: Tensor,
    options: KernelOptions,
    seed: int,
    change: Change | None,
    with_slopes: bool = False,
) -> Iterator[_Strip]:
    batch, heads, length, _ = q.shape
    scores_at_once = 2**21 if q.is_cpu else 2**26
    step = max(16, scores_at_once // (batch * heads * k.shape[2]))
    generator = torch.Generator(q.device).manual_seed(seed) if options.dropout_p else None
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        keys = slice(rows.stop if options.causal else None)
        scores = (q[:, :, rows] * options.scale) @ k[:, :, keys].mT
        slopes = None
        if options.softcap is not None:
            scores.div_(options.softcap).tanh_()
            slopes = 1 - scores.square() if with_slopes else None
            scores.mul_(options.softcap)
        if change is not None:
            scores, slopes = _changed(change, scores, rows, slopes, with_slopes)
        if options.mask is not None:
            scores += _mask_strip(options.mask, rows, keys)
        if options.causal:
            square = scores[..., rows]
            square.masked_fill_(
                square.new_ones(square.shape[2:], dtype=torch.bool).triu_(1), -torch.inf
            )
        keep = None
        if generator is not None:
            survival = 1 - options.dropout_p
            keep = torch.empty_like(scores).bernoulli_(survival, generator=generator)
            keep = keep.div_(survival) if survival else keep
        yield _Strip(rows, keys, scores, keep, slopes)
