"""Runs the kernel on one tile, and makes up for what the kernel cannot do itself."""

from itertools import pairwise

import torch
from torch import Tensor

from seqweave.attention.call import Call
from seqweave.attention.exchange import at_least_fp32
from seqweave.attention.kernels.base import (
    Documents,
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.documents import DocumentBatches, upload
from seqweave.attention.kernels.sdpa import MATH
from seqweave.attention.masks import TileMasks, blind_rows
from seqweave.plan.tiles import Tile


class LocalAttention:
    """Takes and gives log-sum-exps as [B, rows, h], like every other slab."""

    def __init__(self, call: Call, mask: Tensor | None, lost_sums: bool = False) -> None:
        self._call = call
        # Only the blockwise backward sums the weights again.
        self._kernel = MATH if lost_sums else call.kernel
        self.may_lose_sums = (
            mask is not None
            and mask.dtype != torch.bool
            and not (isinstance(call.kernel, Blockwise) or call.dropout_p)
        )
        self._masks = TileMasks(mask, call.needs_grad.attn_mask, call.mask_dtype, call.device)
        self._packs = "packed_documents" in self._kernel.abilities and mask is None
        self._uploaded: dict[tuple[int, ...], Documents] = {}
        self._batched: dict[tuple[int, ...], DocumentBatches] = {}

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> KernelResult:
        options = self._options(tile)
        result = self._kernel_of(tile).forward(q, *self._repeated(q, k, v), options)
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
            if (blind := blind_rows(q, k, result, options)) is not None:
                lse = lse.masked_fill(blind, least)
            lse = lse.nan_to_num(torch.nan, least, least)  # Flash kernels give it an infinity.
        return result._replace(lse=lse.transpose(1, 2))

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
        edges = tile.documents
        if not edges or self._packs:
            return self._kernel
        if edges not in self._batched:
            self._batched[edges] = DocumentBatches(self._kernel, edges, self._call.device)
        return self._batched[edges]

    def _repeated(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        group = q.shape[2] // k.shape[2]
        if group == 1 or "grouped_heads" in self._kernel.abilities:
            return k, v
        return k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)

    def _options(self, tile: Tile) -> KernelOptions:
        band, call = tile.band, self._call
        native = call.plan.native.windows or band.is_causal_square
        has_edges = band.low is not None or band.high is not None
        diagonal = band.keys.stop - band.rows.stop
        return KernelOptions(
            call.scale,
            causal=native and band.high is not None,
            left=diagonal - band.low if native and band.low is not None else None,
            mask=self._masks.of(tile, with_edges=has_edges and not native),
            mask_grad=call.needs_grad.attn_mask,
            dropout_p=call.dropout_p,
            training=any(call.needs_grad),
            documents=self._documents(tile.documents) if tile.documents and self._packs else None,
        )

    def _documents(self, edges: tuple[int, ...]) -> Documents:
        if edges not in self._uploaded:
            host = torch.tensor(edges, dtype=torch.int32, device="cpu").sub_(edges[0])
            boundaries = upload(host, self._call.device)
            self._uploaded[edges] = Documents(boundaries, max(b - a for a, b in pairwise(edges)))
        return self._uploaded[edges]
