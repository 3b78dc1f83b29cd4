"""The collectives as linear maps between the ranks' tensors, each beside its adjoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives.buffers import Shape, Sizes, cut, dense, resized
from seqweave.collectives.handle import Handle, Several
from seqweave.plan.orders import OrderChoice
from seqweave.ranks import transport
from seqweave_ops import backend

# gloo and NCCL both add these. Any other dtype is added in a wider one.
_SUMMABLE = frozenset(
    (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128),
        *(torch.uint8, torch.int8, torch.int32, torch.int64),
    )
)
# gloo's all-gather goes through a copy of the output. From here up, a broadcast by each rank
# straight into its place is quicker.
_BROADCAST_BYTES = 4 << 20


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
        return Handle(x.clone(memory_format=torch.contiguous_format))


@dataclass(slots=True)
class Gather(Move):
    dim: int
    sizes: Sizes
    rank: int
    order: OrderChoice = None

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = self.empty_output(x)
        pieces = cut(output.shape, self.dim, self.sizes, self.order)
        recv, then = pieces.landing(output)
        ranks = len(self.sizes)
        transfer: backend.Transfer | Several
        if x.is_cpu and output.nbytes >= _BROADCAST_BYTES:
            places = recv.view(-1).split_with_sizes(pieces.counts)
            places[self.rank].view(x.shape).copy_(x)
            sources = [rank for rank in range(ranks) if self.sizes[rank]]
            transfer = Several([transport.broadcast(group, places[src], src) for src in sources])
        elif pieces.is_even:
            transfer = transport.all_gather(group, recv, dense(x))
        else:  # Only an all-to-all takes uneven pieces, and it wants one for each peer.
            send = dense(x.expand(ranks, *x.shape))
            transfer = transport.all_to_all(group, recv, send, pieces.counts, [x.numel()] * ranks)
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return ReduceScatter(self.dim, self.sizes, self.rank, self.order)

    def output_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.dim, sum(self.sizes))


@dataclass(slots=True)
class ReduceScatter(Move):
    dim: int
    sizes: Sizes
    rank: int
    order: OrderChoice = None
    adds = True

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output, pieces = self.empty_output(x), cut(x.shape, self.dim, self.sizes, self.order)
        send = pieces.pack(x)
        if pieces.is_even:
            return Handle(output, transport.reduce_scatter(group, output, send))
        ranks = len(self.sizes)
        terms = x.new_empty(ranks, *output.shape)
        arriving = [output.numel()] * ranks
        transfer = transport.all_to_all(group, terms, send, arriving, pieces.counts)
        return Handle(output, transfer, partial(torch.sum, terms, 0, out=output))

    def adjoint(self) -> Move:
        return Gather(self.dim, self.sizes, self.rank, self.order)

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
        sent = cut(x.shape, self.scatter_dim, self.leaving)
        joined = cut(output.shape, self.gather_dim, self.arriving)
        send, (recv, then) = sent.pack(x), joined.landing(output)
        transfer = transport.all_to_all(group, recv, send, joined.counts, sent.counts)
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return AllToAll(self.gather_dim, self.arriving, self.scatter_dim, self.leaving, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        piece = resized(shape, self.scatter_dim, self.leaving[self.rank])
        return resized(piece, self.gather_dim, sum(self.arriving))


@dataclass(slots=True)
class Reduce(Move):
    """Only sums and means are differentiated, and each is its own adjoint."""

    op: str
    adds = True

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        if self.op == "mean":  # Dividing first rides on the copy, and keeps float16 finite.
            output, op = torch.div(x, group.size(), out=self.empty_output(x)), "sum"
        else:
            output, op = x.clone(memory_format=torch.contiguous_format), self.op
        transfer = transport.all_reduce(group, output, op)
        if op in ("max", "min") and x.is_floating_point():
            return Handle(output, transfer, _nan_restorer(x, output, group))
        return Handle(output, transfer)


def _nan_restorer(x: Tensor, output: Tensor, group: ProcessGroup) -> Callable[[], object] | None:
    """The backends' extremes lose NaNs. This asks, during the transfer, whether a rank has one."""

    def on_any_rank(flags: Tensor) -> Tensor:
        return transport.all_reduce(group, dense(flags.view(torch.uint8)), "max").wait().bool()

    if not on_any_rank(x.amax().isnan().unsqueeze(0)):
        return None
    return partial(output.masked_fill_, on_any_rank(x.isnan()), torch.nan)


@dataclass(slots=True)
class Broadcast(Move):
    """Never differentiated. The source gets its own memory back."""

    src: int

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        output = dense(x) if group.rank() == self.src else self.empty_output(x)
        return Handle(output, transport.broadcast(group, output, self.src))
