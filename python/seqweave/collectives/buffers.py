"""Between tensors and the transport's buffers, in which each rank's piece is contiguous."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from seqweave.plan.orders import Order, OrderChoice, pieces_of
from seqweave.torch_private import copy_each

Shape = Sequence[int]
Sizes = tuple[int, ...]


def dense(x: Tensor) -> Tensor:
    """`x` as the transport takes it, copied only if it must be."""
    x = x.contiguous()
    return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def resized(shape: Shape, dim: int, length: int) -> list[int]:
    new_shape = list(shape)
    new_shape[dim] = length
    return new_shape


class Pieces(NamedTuple):
    """A shape, cut along `dim` into a piece for each rank."""

    dim: int
    sizes: Sizes
    shapes: list[list[int]]
    counts: list[int]  # of each piece's elements
    is_even: bool
    is_outermost: bool  # whether the pieces already lie end to end in a contiguous tensor
    order: Order | None  # if a rank's piece is made of runs that lie apart

    def pack(self, x: Tensor) -> Tensor:
        """A buffer of `x`'s pieces."""
        if self.is_outermost:
            return dense(x)
        if self.is_even and self.order is None:
            return dense(self._stacked(x))
        buffer, places = self._buffer(x)
        lengths = self.sizes if self.order is None else self.order.lengths
        # Not split_with_sizes_copy: on CUDA it ignores strides, and divides by an empty length.
        copy_each(places, x.split_with_sizes(lengths, self.dim))
        return buffer

    def landing(self, output: Tensor) -> tuple[Tensor, Callable[[], object] | None]:
        """Where `output`'s pieces should arrive, and what then puts them in place."""
        if self.is_outermost:
            return output, None
        if self.is_even and self.order is None:
            pieces = self._stacked(output)
            buffer = torch.empty_like(pieces, memory_format=torch.contiguous_format)
            return buffer, partial(pieces.copy_, buffer)
        buffer, places = self._buffer(output)
        return buffer, partial(torch.cat, places, self.dim, out=output)

    def _stacked(self, x: Tensor) -> Tensor:
        """Even pieces along a new first dimension, in one torch call."""
        strides = x.stride()
        step = self.sizes[0] * strides[self.dim]
        return x.as_strided((len(self.sizes), *self.shapes[0]), (step, *strides))

    def _buffer(self, like: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A buffer, and the places in it of the tensor's runs, first to last."""
        buffer = like.new_empty((like.numel(),))
        pieces = tuple(map(Tensor.view, buffer.split_with_sizes(self.counts), self.shapes))
        if self.order is None:
            return buffer, pieces
        places, filled = [], [0] * len(pieces)
        for length, owner in zip(self.order.lengths, self.order.owners, strict=True):
            places.append(pieces[owner].narrow(self.dim, filled[owner], length))
            filled[owner] += length
        return buffer, tuple(places)


@lru_cache(maxsize=512)
def cut(shape: torch.Size, dim: int, sizes: Sizes, order: OrderChoice = None) -> Pieces:
    shapes = [resized(shape, dim, size) for size in sizes]
    counts = [prod(piece) for piece in shapes]
    runs = None
    if order is not None:
        lengths, owners = pieces_of(order, shape[dim], len(sizes))
        runs = None if list(owners) == sorted(owners) else Order(tuple(lengths), tuple(owners))
    is_outermost = runs is None and prod(shape[:dim]) == 1
    return Pieces(dim, sizes, shapes, counts, len(set(sizes)) == 1, is_outermost, runs)
