"""Runs the kernel on one tile, and makes up for what the kernel cannot do itself."""

from functools import lru_cache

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


@lru_cache(maxsize=32)
def _plain_options(plan: RankPlan, *what_else_they_follow: object) -> dict[int, KernelOptions]:
    """By the tile's id, those that hold no tensor and so serve every call."""
    return {}


class LocalAttention:
    """Takes and gives log-sum-exps as [B, rows, h], like every other slab."""

    def __init__(self, call: PlannedCall, mask: Tensor | None, lost_sums: bool = False) -> None:
        self._call = call
        # Only the blockwise backward sums the weights again.
        self._kernel = MATH if lost_sums else call.kernel
        self.may_lose_sums = (
            mask is not None
            and mask.dtype != torch.bool
            and not (isinstance(call.kernel, Blockwise) or call.dropout_p)
        )
        self._masks = TileMasks(mask, call.needs_grad.attn_mask, call.mask_dtype, call.device)
        self._packs = packs_with(self._kernel, mask)
        self._groups_heads = "grouped_heads" in self._kernel.abilities and not (
            mask is not None and hides_in_keys(self._kernel) and varies_along(mask)[0]
        )
        self._takes_windows = call.plan.native.windows and not lost_sums
        self._is_masked = mask is not None
        self._overlapped = overlapped_tiles(call.plan)
        self._known = _plain_options(
            call.plan, call.scale, call.dropout_p, call.softcap, any(call.needs_grad)
        )
        self._batched: dict[tuple[int, ...], DocumentBatches] = {}

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> KernelResult:
        options, kernel = self._options(tile), self._kernel_of(tile)
        result = kernel.forward(q, *self._repeated(q, k, v), options)
        out, lse, shape = result.out, result.lse, (*q.shape[:3], v.shape[3])
        if not isinstance(out, Tensor) or (out.shape, out.dtype) != (shape, q.dtype):
            got = (
                f"{out.dtype} {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
            )
            raise ValueError(f"it must return {q.dtype} {list(shape)}, but returned {got}")
        if lse is None:
            if "row_ranges" in self._kernel.abilities:
                raise ValueError('it declares "row_ranges", but returned no log-sum-exp')
            return result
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
            result = result._replace(lse=result.lse.transpose(1, 2))
        keys, values = self._repeated(q, k, v)
        dq, dk, dv, dmask = self._kernel_of(tile).backward(
            grad, q, keys, values, result, self._options(tile)
        )
        if keys is not k:
            dk, dv = (
                x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=at_least_fp32(x.dtype))
                for x in (dk, dv)
            )
        return dq, dk, dv, dmask

    def _kernel_of(self, tile: Tile) -> Kernel | DocumentBatches:
        kernel, edges = self._kernel, tile.documents
        if isinstance(kernel, Mixed) and id(tile) in cudnn_tiles(self._call.plan, self._is_masked):
            return kernel.cudnn
        if not edges or self._packs:
            return kernel
        if edges not in self._batched:
            self._batched[edges] = DocumentBatches(kernel, edges, self._call.device)
        return self._batched[edges]

    def _repeated(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        group = q.shape[2] // k.shape[2]
        if group == 1 or self._groups_heads:
            return k, v
        return k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)

    def _options(self, tile: Tile) -> KernelOptions:
        if self._is_masked or tile.documents:
            return self._new_options(tile)
        if (options := self._known.get(id(tile))) is None:
            options = self._new_options(tile)
            if options.mask is None:
                self._known[id(tile)] = options
        return options

    def _new_options(self, tile: Tile) -> KernelOptions:
        band, call = tile.band, self._call
        native = self._takes_windows or band.is_causal_square
        has_edges = band.low is not None or band.high is not None
        left, right = band.sides if native else (None, None)
        documents, key_documents = (
            packed(edges, call.device) if edges and self._packs else None
            for edges in (tile.documents, tile.key_documents)
        )
        return KernelOptions(
            call.scale,
            causal=right == 0,
            left=left,
            mask=self._masks.of(tile, with_edges=has_edges and not native),
            mask_grad=call.needs_grad.attn_mask,
            dropout_p=call.dropout_p,
            training=any(call.needs_grad),
            documents=documents,
            right=right or None,
            key_documents=key_documents,
            overlapped=id(tile) in self._overlapped,
            softcap=call.softcap,
        )
