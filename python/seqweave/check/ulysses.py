"""Plain Ulysses: exchange all heads, attend, exchange back, in plain torch.distributed."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B, s, H, D]


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """The local attention that every contender gets, on [B, S, H, D]."""
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def even_slices(total: int, parts: int) -> list[slice]:
    sizes = (total // parts + (part < total % parts) for part in range(parts))
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse = received, sent, group
        out = flat.new_empty(sum(received))
        dist.all_to_all_single(out, flat.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None


def _to_heads(
    x: Tensor, heads: list[slice], sizes: Sequence[int], group: dist.ProcessGroup
) -> Tensor:
    """[B, s, H, D] -> [B, S, h, D], where rank r gets `heads[r]`."""
    pieces = [x[:, :, part].transpose(0, 1) for part in heads]
    row = pieces[group.rank()].shape[1:]
    flat = torch.cat([piece.flatten() for piece in pieces])
    sent, received = [piece.numel() for piece in pieces], [n * row.numel() for n in sizes]
    return _AllToAll.apply(flat, sent, received, group).view(sum(sizes), *row).transpose(0, 1)


def _to_tokens(
    x: Tensor, heads: list[slice], sizes: Sequence[int], group: dist.ProcessGroup
) -> Tensor:
    """[B, S, h, D] -> [B, s, H, D]."""
    batch, _, own_heads, width = x.shape
    shapes = [torch.Size((sizes[group.rank()], batch, h.stop - h.start, width)) for h in heads]
    sent, received = [n * batch * own_heads * width for n in sizes], [s.numel() for s in shapes]
    pieces = _AllToAll.apply(x.transpose(0, 1).flatten(), sent, received, group).split(received)
    return torch.cat([p.view(s).transpose(0, 1) for p, s in zip(pieces, shapes, strict=True)], 2)


def serial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup,
    sizes: Sequence[int],
    attend: Attention,
) -> Tensor:
    """Whole heads go to each rank, with the key/value heads that they read."""
    per_key = q.shape[2] // k.shape[2]
    heads = even_slices(q.shape[2], group.size())
    kv_heads = [slice(part.start // per_key, -(-part.stop // per_key)) for part in heads]
    q = _to_heads(q, heads, sizes, group)
    k, v = (_to_heads(x, kv_heads, sizes, group) for x in (k, v))
    own = heads[group.rank()]
    if own.start == own.stop:  # No head, but this rank still joins every exchange in backward.
        return _to_tokens(q + k.sum() + v.sum(), heads, sizes, group)
    if k.shape[2] > 1 and (own.start % per_key or own.stop % per_key):  # Groups of unequal size.
        index = torch.arange(own.start, own.stop, device=q.device) // per_key - own.start // per_key
        k, v = k[:, :, index], v[:, :, index]
    return _to_tokens(attend(q, k, v), heads, sizes, group)
