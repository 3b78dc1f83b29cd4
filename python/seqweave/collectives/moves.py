"""The collectives as linear maps between the ranks' tensors, each beside its adjoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import buffers
from seqweave.collectives.buffers import Shape, Sizes, dense, resized
from seqweave.collectives.handle import Handle
from seqweave_ops import backend

# gloo and NCCL both add these. Any other dtype is added in a wider one.
_SUMMABLE = frozenset(
    (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128),
        *(torch.uint8, torch.int8, torch.int32, torch.int64),
    )
)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in _SUMMABLE:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


class Move:
    """One rank's part in a collective whose lengths are all known. It knows no autograd."""

    __slots__ = ()
    adds: ClassVar[bool] = False

    def start(self, x: Tensor, group: ProcessGroup | None) -> Handle:
        if not self.adds or x.dtype in _SUMMABLE:
            return self._start(x, group)  # type: ignore[arg-type]  # None: nothing is sent
        wide = self.start(x.to(arithmetic_dtype(x.dtype)), group)
        if wide._transfer is None:
            return Handle(wide._output.to(x.dtype))
        output = torch.empty_like(wide._output, dtype=x.dtype)
        return Handle(output, wide, partial(output.copy_, wide._output))

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        raise NotImplementedError

    def adjoint(self) -> "Move":
        return self

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def empty_output(self, x: Tensor) -> Tensor:
        return x.new_empty(self.output_shape(x.shape))


class Copy(Move):
    """Any of the others, on one rank."""

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        return Handle(self.empty_output(x).copy_(x))


@dataclass(slots=True)
class Gather(Move):
    dim: int
    sizes: Sizes
    rank: int

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = self.empty_output(x)
        recv, then = _landing(output, self.dim, self.sizes)
        if buffers.are_equal(self.sizes):
            return Handle(output, backend.transport().all_gather(group, recv, dense(x)), then)
        # Only an all-to-all takes uneven pieces, and it wants one for each peer.
        ranks = len(self.sizes)
        send = dense(x.expand(ranks, *x.shape))
        arriving = buffers.counts(x.shape, self.dim, self.sizes)
        transfer = backend.transport().all_to_all(group, recv, send, arriving, [x.numel()] * ranks)
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return ReduceScatter(self.dim, self.sizes, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.dim, sum(self.sizes))


@dataclass(slots=True)
class ReduceScatter(Move):
    dim: int
    sizes: Sizes
    rank: int
    adds = True

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output, send = self.empty_output(x), buffers.pack(x, self.dim, self.sizes)
        if buffers.are_equal(self.sizes):
            return Handle(output, backend.transport().reduce_scatter(group, output, send))
        ranks = len(self.sizes)
        terms = x.new_empty(ranks, *output.shape)
        leaving = buffers.counts(x.shape, self.dim, self.sizes)
        transfer = backend.transport().all_to_all(
            group, terms, send, [output.numel()] * ranks, leaving
        )
        return Handle(output, transfer, partial(torch.sum, terms, 0, out=output))

    def adjoint(self) -> Move:
        return Gather(self.dim, self.sizes, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.dim, self.sizes[self.rank])


@dataclass(slots=True)
class AllToAll(Move):
    scatter_dim: int
    leaving: Sizes  # along scatter_dim, of the piece for each rank
    gather_dim: int
    arriving: Sizes  # along gather_dim, of the piece from each rank
    rank: int

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = self.empty_output(x)
        recv, then = _landing(output, self.gather_dim, self.arriving)
        transfer = backend.transport().all_to_all(
            group,
            recv,
            buffers.pack(x, self.scatter_dim, self.leaving),
            buffers.counts(output.shape, self.gather_dim, self.arriving),
            buffers.counts(x.shape, self.scatter_dim, self.leaving),
        )
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return AllToAll(self.gather_dim, self.arriving, self.scatter_dim, self.leaving, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        piece = resized(shape, self.scatter_dim, self.leaving[self.rank])
        return resized(piece, self.gather_dim, sum(self.arriving))


@dataclass(slots=True)
class Sum(Move):
    divisor: int
    adds = True

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = self.empty_output(x)
        if self.divisor == 1:
            output.copy_(x)
        else:  # Dividing first rides on the copy, and keeps float16 from overflowing.
            torch.div(x, self.divisor, out=output)
        return Handle(output, backend.transport().all_reduce(group, output, "sum"))


@dataclass(slots=True)
class Broadcast(Move):
    """Never differentiated."""

    src: int

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = self.empty_output(x)
        if group.rank() != self.src:
            return Handle(output, backend.transport().broadcast(group, output, self.src))
        send = dense(x)
        transfer = backend.transport().broadcast(group, send, self.src)
        return Handle(output.copy_(send), transfer)


def _landing(output: Tensor, dim: int, sizes: Sizes) -> tuple[Tensor, Callable[[], None] | None]:
    """Where pieces to be joined along `dim` arrive, and what then moves them into `output`."""
    if buffers.is_outermost(output.shape, dim):
        return output, None
    recv = output.new_empty(output.numel())
    return recv, partial(buffers.unpack, recv, output, dim, sizes)
