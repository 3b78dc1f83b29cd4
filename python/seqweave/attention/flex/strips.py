"""Attends to a tiling one row of blocks at a time, on a copy of just the keys that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqweave.attention.flex.tables import FULL, PARTIAL
from seqweave.attention.flex.tilings import Mod, Tiling
from seqweave.attention.kernels.base import Kernel, KernelOptions, KernelResult
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.sdpa import CPU_FLASH
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import with_vmap

_ALL = slice(None)


class _Strip(NamedTuple):
    rows: tuple[slice, slice, slice]  # with the samples and heads, into q
    key_heads: tuple[slice, slice, slice]  # into k
    keys: Tensor
    kernel: Kernel
    options: KernelOptions
    is_blind: Tensor | None  # [B, h, rows]

    def read(self, x: Tensor, heads: int) -> Tensor:
        """Of k or v."""
        x = x[self.key_heads].index_select(1, self.keys)
        if "grouped_heads" in self.kernel.abilities:
            return x
        return x.repeat_interleave(heads // x.shape[2], dim=2)


def forward(
    q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, sees: Mod, changed: Mod | None, scale: float
) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=at_least_fp32(q.dtype))
    for strip in _strips(q, k, tiling, sees, changed, scale):
        rows = q[strip.rows]
        keys, values = (strip.read(x, rows.shape[2]) for x in (k, v))
        result = strip.kernel.forward(rows, keys, values, strip.options)
        assert result.lse is not None
        if strip.is_blind is not None:
            result.lse.masked_fill_(strip.is_blind, -torch.inf)
        out[strip.rows], lse[strip.rows] = result.out, result.lse.transpose(1, 2)
    return out, lse.transpose(1, 2)


def backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiling: Tiling,
    sees: Mod,
    changed: Mod | None,
    scale: float,
) -> tuple[Tensor, ...]:
    wide = at_least_fp32(q.dtype)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=wide) for x in (q, k, v))
    lse = lse.nan_to_num(torch.nan, 0, 0).transpose(1, 2)
    for strip in _strips(q, k, tiling, sees, changed, scale):
        rows = q[strip.rows]
        keys, values = (strip.read(x, rows.shape[2]) for x in (k, v))
        result = KernelResult(out[strip.rows], lse[strip.rows].transpose(1, 2))
        grads = strip.kernel.backward(grad[strip.rows], rows, keys, values, result, strip.options)
        dq[strip.rows] = grads[0]
        for total, part in (dk[strip.key_heads], grads[1]), (dv[strip.key_heads], grads[2]):
            if part.shape[2] > total.shape[2]:
                part = part.unflatten(2, (total.shape[2], -1)).sum(3)
            total.index_add_(1, strip.keys, part.to(wide))
    return dq, dk, dv


def _strips(
    q: Tensor, k: Tensor, tiling: Tiling, sees: Mod, changed: Mod | None, scale: float
) -> Iterator[_Strip]:
    if "on the host" not in tiling.derived:
        tiling.derived["on the host"] = tiling.kinds.cpu().numpy()
    kinds, (height, width) = tiling.derived["on the host"], tiling.block
    group = q.shape[2] // k.shape[2]
    numbers = [torch.arange(n, dtype=torch.int32, device=q.device) for n in q.shape[:3]]

    def keys_of(is_read: np.ndarray) -> np.ndarray:
        keys = np.flatnonzero(is_read)[:, None] * width + np.arange(width)
        return keys[keys < k.shape[1]]

    for sample, head, down in product(*map(range, kinds.shape[:3])):
        partial, full = (keys_of(kinds[sample, head, down] == kind) for kind in (PARTIAL, FULL))
        if not len(partial) + len(full):
            continue
        samples = _ALL if len(kinds) == 1 else slice(sample, sample + 1)
        heads, key_heads = (
            _ALL if kinds.shape[1] == 1 else slice(at, at + 1) for at in (head, head // group)
        )
        rows = slice(down * height, (down + 1) * height)
        keys = torch.from_numpy(np.concatenate([partial, full])).to(q.device)
        places = numbers[0][samples], numbers[2][heads], numbers[1][rows], keys.int()
        hidden = _hidden(sees, places, len(partial))
        options, is_blind = KernelOptions(scale), None
        if hidden is not None and not len(full):
            is_blind = hidden.all(-1)
        kernel: Kernel = CPU_FLASH
        if changed is not None or not q.is_cpu:
            kernel = Blockwise(_Scores(changed, places, hidden))
        elif hidden is not None:
            mask = q.new_zeros(*hidden.shape[:3], len(keys))
            mask[..., : len(partial)].masked_fill_(hidden, -torch.inf)
            options = options._replace(mask=mask)
        of_q, of_k = (samples, rows, heads), (samples, _ALL, key_heads)
        yield _Strip(of_q, of_k, keys, kernel, options, is_blind)


def _hidden(sees: Mod, places: tuple[Tensor, ...], count: int) -> Tensor | None:
    """Of the first `count` keys. Samples and heads that are alike take no room."""
    if not count:
        return None
    seen = _on_grid(sees, 0)(*places[:3], places[3][:count])
    seen = seen[tuple(slice(None if stride else 1) for stride in seen.stride()[:2])]
    if seen.stride()[2:] == (0, 0) and seen.is_cpu and seen[..., 0, 0].all():
        return None
    return ~seen.bool()


@dataclass(frozen=True)
class _Scores:
    changed: Mod | None
    places: tuple[Tensor, ...]
    hidden: Tensor | None

    def __call__(self, scores: Tensor, rows: slice) -> Tensor:
        samples, heads, all_rows, keys = self.places
        if self.changed is not None:
            changed = _on_grid(self.changed, 1)(scores, samples, heads, all_rows[rows], keys)
            scores = changed.to(scores.dtype)
        scores = scores.clone(memory_format=torch.contiguous_format)
        if self.hidden is not None:
            scores[..., : self.hidden.shape[3]].masked_fill_(self.hidden[:, :, rows], -torch.inf)
        return scores


def _on_grid(function: Mod, scores: int) -> Mod:
    """From scalars to [B, h, rows, keys]. So many `scores` of that shape come first."""
    for dim in reversed(range(4)):
        indices = (0 if place == dim else None for place in range(4))
        function = torch.vmap(function, (*[0] * scores, *indices))
    return with_vmap()(function)
