"""Packed documents as a kernel takes them, or else in batches of those that have one length."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqweave.attention.kernels.base import (
    Documents,
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)
from seqweave.attention.kernels.uploads import uploaded

_SORTED_BELOW = 128  # mean length. Longer documents gain less from batching than the copies cost.


class _Batches(NamedTuple):
    shapes: list[tuple[int, int]]  # documents, and their length
    tokens: Tensor | None  # in the batches' order, if that is not their own
    places: Tensor | None  # and the way back


class DocumentBatches:
    """Has a Kernel's two methods, for the documents between `edges`."""

    def __init__(self, kernel: Kernel, edges: tuple[int, ...], device: torch.device) -> None:
        self._kernel = kernel
        self._shapes, *indices = _batches(edges)
        self._tokens, self._places = (x if x is None else uploaded(x, device) for x in indices)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        results = [
            self._kernel.forward(*inputs)
            for inputs in zip(*map(self._cut, (q, k, v)), self._options(options), strict=True)
        ]
        lses = [x.lse.transpose(1, 2) for x in results if x.lse is not None]
        return KernelResult(
            self._joined([result.out for result in results]),
            self._joined(lses).transpose(1, 2) if lses else None,
            tuple(x for result in results for x in result.saved),
            [(len(result.saved), result.memo) for result in results],
        )

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        no_lse = [None] * len(self._shapes)
        lses = no_lse if result.lse is None else self._cut(result.lse.transpose(1, 2))
        pieces = zip(*map(self._cut, (grad, q, k, v, result.out)), strict=True)
        saved, grads = iter(result.saved), []
        for (*inputs, out), lse, (count, memo), batch_options in zip(
            pieces, lses, result.memo, self._options(options), strict=True
        ):
            kept = tuple(next(saved) for _ in range(count))
            own = KernelResult(out, lse if lse is None else lse.transpose(1, 2), kept, memo)
            grads.append(self._kernel.backward(*inputs, own, batch_options)[:3])  # type: ignore[call-arg]
        dq, dk, dv = map(self._joined, zip(*grads, strict=True))
        return dq, dk, dv, None

    def _options(self, options: KernelOptions) -> Iterator[KernelOptions]:
        if options.mask is None:
            return (options for _ in self._shapes)
        by_key = self._cut(options.mask.permute(0, 3, 1, 2))
        return (options._replace(mask=mask.permute(0, 2, 3, 1)) for mask in by_key)

    def _cut(self, x: Tensor) -> list[Tensor]:
        """[1, tokens, ...] as batches."""
        x = x[0] if self._tokens is None else x[0].index_select(0, self._tokens)
        pieces = x.split_with_sizes([count * length for count, length in self._shapes])
        return [x.unflatten(0, shape) for x, shape in zip(pieces, self._shapes, strict=True)]

    def _joined(self, batches: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
        pieces = [x.flatten(0, 1) for x in batches]
        x = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return (x if self._places is None else x.index_select(0, self._places))[None]


def packed(edges: tuple[int, ...], device: torch.device) -> Documents:
    boundaries, longest = _on_host(edges)
    return Documents(uploaded(boundaries, device), longest)


@lru_cache(maxsize=64)
def _on_host(edges: tuple[int, ...]) -> Documents:
    boundaries = np.array(edges, dtype=np.int32) - np.int32(edges[0])
    return Documents(torch.from_numpy(boundaries), int(np.diff(boundaries).max()))


@lru_cache(maxsize=32)
def _batches(edges: tuple[int, ...]) -> _Batches:
    lengths = np.diff(edges)
    tokens = places = None
    if lengths.mean() < _SORTED_BELOW and (lengths[1:] < lengths[:-1]).any():
        order = np.argsort(np.repeat(lengths, lengths), kind="stable")
        tokens, places, lengths = *map(torch.from_numpy, (order, order.argsort())), np.sort(lengths)
    starts = np.flatnonzero(np.diff(lengths, prepend=0))
    counts = np.diff(starts, append=len(lengths))
    return _Batches(
        list(zip(counts.tolist(), lengths[starts].tolist(), strict=True)), tokens, places
    )
