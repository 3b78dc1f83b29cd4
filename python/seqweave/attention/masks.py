"""Additive masks for one tile: its slice of the caller's mask, and window edges."""

import torch
from torch import Tensor

from seqweave.attention.kernels.base import KernelOptions, KernelResult
from seqweave.plan.bands import Band
from seqweave.plan.tiles import Tile


def four_dimensional(mask: Tensor) -> Tensor:
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def varies_along(mask: Tensor) -> tuple[bool, bool, bool]:
    """Whether it holds a value for each head, for each row, and for each key."""
    mask = four_dimensional(mask)
    heads, rows, keys = (mask.shape[dim] > 1 and mask.stride(dim) != 0 for dim in (-3, -2, -1))
    return heads, rows, keys


def tile_slice(mask: Tensor, tile: Tile) -> Tensor:
    """A tile's part of a [B, H, S, keys] tensor, any of whose dimensions may be 1."""
    shape = mask.shape
    for dim, run in (1, tile.heads), (2, tile.band.rows), (3, tile.band.keys):
        if shape[dim] not in (1, len(run)):
            mask = mask.narrow(dim, run.start, len(run))
    return mask


def blind_rows(q: Tensor, k: Tensor, result: KernelResult, options: KernelOptions) -> Tensor | None:
    """Which rows of a tile see no key, as [B, h, rows]. Kernels give them a log-sum-exp of 0."""
    assert result.lse is not None
    suspects = result.lse == 0
    if suspects.is_cpu and not suspects.any():
        return None
    keys, hidden = k[:, :1], torch.zeros_like(suspects)
    group = q.shape[2] // k.shape[2]
    if options.mask is not None:
        any_key, first_key = (options.mask != -torch.inf).max(dim=-1)
        hidden |= ~any_key
        if options.causal:
            hidden |= first_key > torch.arange(q.shape[1], device=q.device)
        # The mask may differ between the heads that share a key head.
        index = first_key.expand(suspects.shape).transpose(1, 2).unflatten(2, (-1, group))
        keys = k[:, :, :, None].take_along_dim(index[..., None], dim=1)
    else:
        keys = keys[:, :, :, None]
    # A true 0 is told from that of scores which are all -inf by the first of them.
    scores = (q.unflatten(2, (-1, group)).to(result.lse.dtype) * keys).sum(-1).flatten(2)
    is_zero = (result.out == 0).all(-1)
    overflowed = is_zero & (scores * options.scale < torch.finfo(scores.dtype).min * 1e-8)
    return suspects & (hidden | overflowed.transpose(1, 2))


class TileMasks:
    def __init__(
        self, mask: Tensor | None, learned: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype = dtype
        self._device = device
        self._last_edges: tuple[Band, Tensor] | None = None
        if mask is not None:
            mask = four_dimensional(mask)
            # An expanded key mask must not become S x S on its way to the kernel.
            if not learned and 0 in mask.stride():
                mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        self._mask = mask

    def of(self, tile: Tile, with_edges: bool) -> Tensor | None:
        mask = None if self._mask is None else self._additive(tile_slice(self._mask, tile))
        if not with_edges:
            return mask
        return self._edges(tile.band) if mask is None else mask + self._edges(tile.band)

    def _additive(self, mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            return torch.full_like(mask, -torch.inf, dtype=self._dtype).masked_fill_(mask, 0)
        mask = mask.to(self._dtype)
        if mask.is_cuda and mask.dtype in (torch.bfloat16, torch.float32):
            # CUDA's kernels multiply by log2(e), which would turn finfo.min into -inf.
            return torch.where(mask < -1e38, mask / 2, mask)
        return mask

    def _edges(self, band: Band) -> Tensor:
        diagonal = band.keys.start - band.rows.start
        low, high = (None if bound is None else bound - diagonal for bound in band[2:])
        shape = Band(range(len(band.rows)), range(len(band.keys)), low, high)
        # All the inner strips of a window look alike.
        if self._last_edges is None or self._last_edges[0] != shape:
            seen = torch.ones(len(band.rows), len(band.keys), dtype=torch.bool, device=self._device)
            seen = seen if low is None else seen.triu_(low)
            seen = seen if high is None else seen.tril_(high)
            self._last_edges = shape, self._additive(seen)[None, None]
        return self._last_edges[1]
