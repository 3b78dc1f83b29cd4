"""Additive masks for one tile: its slice of the caller's mask, and window edges."""

import torch
from torch import Tensor

from seqweave.plan.pattern import Band
from seqweave.plan.tiles import Tile


def four_dimensional(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.dim())]


def tile_slice(mask: Tensor, tile: Tile) -> Tensor:
    """A tile's part of a [B, H, S, keys] tensor, any of whose dimensions may be 1."""
    for dim, run in enumerate((tile.heads, tile.band.rows, tile.band.keys), start=1):
        if mask.shape[dim] > 1:
            mask = mask.narrow(dim, run.start, len(run))
    return mask


def blind_rows(mask: Tensor, causal: bool, rows: int) -> Tensor:
    """Which rows of a tile see no key, as [B, h, rows] with the mask's dimensions of 1."""
    any_key, first_key = (mask != -torch.inf).max(dim=-1)
    if causal:
        return ~any_key | (first_key > torch.arange(rows, device=mask.device))
    return ~any_key


class TileMasks:
    def __init__(
        self, mask: Tensor | None, learned: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype = dtype
        self._device = device
        self._last_edges: tuple[Band, Tensor] | None = None
        if mask is not None:
            mask = four_dimensional(mask)
            if not learned:  # an expanded key mask must not become S x S on its way to the kernel
                mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
            if mask.shape[1] == 1:  # every chunk of heads would convert the same values
                mask = self._additive(mask)
        self._mask = mask

    def of(self, tile: Tile, with_edges: bool) -> Tensor | None:
        mask = None if self._mask is None else self._additive(tile_slice(self._mask, tile))
        if not with_edges:
            return mask
        return self._edges(tile.band) if mask is None else mask + self._edges(tile.band)

    def _additive(self, mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            return torch.full_like(mask, -torch.inf, dtype=self._dtype).masked_fill_(mask, 0)
        return mask.to(torch.promote_types(mask.dtype, self._dtype))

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
