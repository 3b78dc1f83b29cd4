"""Runs the kernel on one tile, and makes up for what the kernel cannot do itself."""

from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from seqweave.attention.call import PlannedCall
from seqweave.attention.kernel_choice import hides_in_keys, packs_with
from seqweave.attention.kernels.base import (
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.documents import DocumentBatches, packed
from seqweave.attention.kernels.sdpa import MATH, Mixed
from seqweave.attention.masks import TileMasks, blind_rows, varies_along
from seqweave.attention.roles import cudnn_tiles, overlapped_tiles
from seqweave.plan.steps import RankPlan
from seqweave.plan.tiles import Tile
from seqweave.tensors import at_least_fp32


class _TileCall(NamedTuple):
    """How one tile is run, but for the tensors, which a cache must not hold."""

    options: KernelOptions
    masks_edges: bool
    suits_cudnn: bool


@lru_cache(maxsize=32)
def _tile_calls(plan: RankPlan, *what_else_they_follow: object) -> dict[int, _TileCall]:
    """By the tile's id."""
    return {}


class LocalAttention:
    """Takes and gives log-sum-exps as [B, rows, h], like every other slab."""

    def __init__(self, call: PlannedCall, mask: Tensor | None, lost_sums: bool = False) -> None:
        recipe = self._recipe = call.recipe
        # Only the blockwise backward sums the weights again.
        kernel = self._kernel = MATH if lost_sums else call.kernel
        self.may_lose_sums = (
            mask is not None
            and mask.dtype != torch.bool
            and not (isinstance(call.kernel, Blockwise) or recipe.dropout_p)
        )
        self._mask, self._lost_sums = mask, lost_sums
        self._masks = TileMasks(mask, recipe.needs_grad.attn_mask, recipe.mask_dtype, recipe.device)
        self._is_mixed = type(kernel) is Mixed
        asked = recipe.scale, recipe.dropout_p, recipe.softcap, recipe.needs_grad
        self._calls = _tile_calls(recipe.plan, asked, mask is None, lost_sums, self._is_mixed)
        self._batched: dict[tuple[int, ...], DocumentBatches] = {}

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor, wants_lse: bool) -> KernelResult:
        kernel, options = self._call_of(tile)
        result = kernel.forward(q, *self._repeated(tile, k, v), options)
        out, lse, (batch, rows, heads, _) = result.out, result.lse, q.shape
        shape = batch, rows, heads, self._recipe.plan.problem.widths[2]
        if not isinstance(out, Tensor) or out.shape != shape or out.dtype is not q.dtype:
            got = (
                f"{out.dtype} {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise ValueError(f"it must return {q.dtype} {list(shape)}, but returned {got}")
        if lse is None:
            if "row_ranges" in self._kernel.abilities:
                raise ValueError('it declares "row_ranges", but returned no log-sum-exp')
            return result
        if not wants_lse:
            return KernelResult(out)
        if tile.partial:  # A row that sees nothing here must have no weight in the merge.
            least = torch.finfo(lse.dtype).min
            is_marked = getattr(kernel, "marks_blind_rows", False)
            if not is_marked and (blind := blind_rows(q, k, result, options)) is not None:
                lse = lse.masked_fill(blind, least)
            lse = lse.nan_to_num(torch.nan, least, least)  # Flash kernels give it an infinity.
        return KernelResult(out, lse.transpose(1, 2), result.saved, result.memo)

    def backward(
        self, tile: Tile, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelResult
    ) -> Gradients:
        if result.lse is not None:
            result = KernelResult(result.out, result.lse.transpose(1, 2), *result[2:])
        (kernel, options), (keys, values) = self._call_of(tile), self._repeated(tile, k, v)
        dq, dk, dv, dmask = kernel.backward(grad, q, keys, values, result, options)
        if keys is not k:
            dk, dv = (
                x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=at_least_fp32(x.dtype))
                for x in (dk, dv)
            )
        return dq, dk, dv, dmask

    def _call_of(self, tile: Tile) -> tuple[Kernel | DocumentBatches, KernelOptions]:
        if (known := self._calls.get(id(tile))) is None:
            known = self._calls[id(tile)] = self._tile_call(tile)
        (options, masks_edges, suits_cudnn), kernel = known, self._kernel
        if masks_edges or self._mask is not None:
            options = options._replace(mask=self._masks.of(tile, masks_edges))
        if suits_cudnn:
            return cast(Mixed, kernel).cudnn, options
        if not (edges := tile.documents):
            return kernel, options
        device = self._recipe.device
        if packs_with(kernel, self._mask):
            keys = packed(tile.key_documents, device) if tile.key_documents else None
            return kernel, options._replace(documents=packed(edges, device), key_documents=keys)
        if edges not in self._batched:
            self._batched[edges] = DocumentBatches(kernel, edges, device)
        return self._batched[edges], options

    def _tile_call(self, tile: Tile) -> _TileCall:
        band, recipe, plan = tile.band, self._recipe, self._recipe.plan
        native = (plan.native.windows and not self._lost_sums) or band.is_causal_square
        left, right = band.sides if native else (None, None)
        options = KernelOptions(
            recipe.scale,
            causal=right == 0,
            left=left,
            mask_grad=recipe.needs_grad.attn_mask,
            dropout_p=recipe.dropout_p,
            training=any(recipe.needs_grad),
            right=right or None,
            overlapped=id(tile) in overlapped_tiles(plan),
            softcap=recipe.softcap,
            heads=tile.heads,
            rows=tile.runs[0],
            keys=tile.runs[1],
        )
        masks_edges = not native and (band.low is not None or band.high is not None)
        suits_cudnn = self._is_mixed and id(tile) in cudnn_tiles(plan, self._mask is not None)
        return _TileCall(options, masks_edges, suits_cudnn)

    def _repeated(self, tile: Tile, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        group = len(tile.heads) // (tile.kv.heads.stop - tile.kv.heads.start)
        kernel, mask = self._kernel, self._mask
        if group == 1 or (
            "grouped_heads" in kernel.abilities
            and not (mask is not None and hides_in_keys(kernel) and varies_along(mask)[0])
        ):
            return k, v
        return k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
