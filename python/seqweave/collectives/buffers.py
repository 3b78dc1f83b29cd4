"""Between tensors and the transport's buffers, in which each rank's piece is contiguous."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

Shape = Sequence[int]
Sizes = tuple[int, ...]


def dense(x: Tensor) -> Tensor:
    """`x` as the transport takes it, copied only if it must be."""
    return x.contiguous().resolve_conj().resolve_neg()


def resized(shape: Shape, dim: int, length: int) -> list[int]:
    new_shape = list(shape)
    new_shape[dim] = length
    return new_shape


def are_equal(sizes: Sizes) -> bool:
    return sizes.count(sizes[0]) == len(sizes)


def counts(shape: Shape, dim: int, sizes: Sequence[int]) -> list[int]:
    """The elements in each piece, when `shape` is cut along `dim`."""
    row = prod(resized(shape, dim, 1))
    return [row * size for size in sizes]


def is_outermost(shape: Shape, dim: int) -> bool:
    """Whether pieces cut along `dim` already lie end to end in a contiguous tensor."""
    return prod(shape[:dim]) == 1


def pack(x: Tensor, dim: int, sizes: Sizes) -> Tensor:
    """A buffer of `x`'s pieces along `dim`."""
    if is_outermost(x.shape, dim):
        return dense(x)
    if are_equal(sizes):
        return dense(torch.unflatten(x, dim, (len(sizes), sizes[0])).movedim(dim, 0))
    buffer = x.new_empty(x.numel())
    for place, piece in zip(
        _pieces(buffer, x.shape, dim, sizes), x.split_with_sizes(sizes, dim), strict=True
    ):
        place.copy_(piece)
    return buffer


def unpack(buffer: Tensor, output: Tensor, dim: int, sizes: Sizes) -> None:
    """Join a flat buffer's pieces along `dim` of `output`."""
    torch.cat(_pieces(buffer, output.shape, dim, sizes), dim, out=output)


def _pieces(buffer: Tensor, shape: Shape, dim: int, sizes: Sizes) -> Sequence[Tensor]:
    if are_equal(sizes):
        return buffer.view(len(sizes), *resized(shape, dim, sizes[0])).unbind()
    flat = buffer.split_with_sizes(counts(shape, dim, sizes))
    return [piece.view(resized(shape, dim, n)) for piece, n in zip(flat, sizes, strict=True)]
