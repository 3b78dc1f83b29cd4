"""Trades token shards for head shards and back, on the fused pack kernels.

Shapes: N tensors that travel together (1, or 3 for q, k and v), B batch, S all tokens, s this
rank's tokens, H all heads, h this rank's heads, D head width.

It is the core's all-to-all between [s, B, N, H, D] and [S, B, N, h, D], packed another way. The
headers and the bytes are the same, so ranks may differ in which of the two they run.
"""

import functools
from dataclasses import astuple
from typing import cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives import eager, moves
from seqweave.collectives.buffers import Shape, Sizes, cut
from seqweave.collectives.handle import Handle
from seqweave.collectives.request import Request
from seqweave.compiling import is_watched
from seqweave.plan.rows import consecutive
from seqweave.ranks import transport
from seqweave_ops.layout import FLOAT_DTYPES, Block, Layout
from seqweave_ops.packing import Tensors, pack, unpack

_TOKENS, _HEADS = 0, 3


def collect_tokens(x: Tensor, group: ProcessGroup) -> Tensor:
    """[B, s, N, H, D] to [B, S, N, h, D], with the heads cut as `tensor_split` cuts."""
    return _exchange(x.transpose(0, 1), _HEADS, _TOKENS, group).transpose(0, 1)


def collect_heads(x: Tensor, group: ProcessGroup) -> Tensor:
    """[B, S, h, D] to [B, s, H, D], with the tokens cut as `tensor_split` cuts."""
    output = _exchange(x.transpose(0, 1).unsqueeze(2), _TOKENS, _HEADS, group)
    return output.squeeze(2).transpose(0, 1).contiguous()


def _exchange(x: Tensor, scatter_dim: int, gather_dim: int, group: ProcessGroup) -> Tensor:
    if x.dtype not in FLOAT_DTYPES or is_watched():
        return collectives.all_to_all(x, scatter_dim, gather_dim, group)
    request = _Request("all_to_all", True, dim=gather_dim, scatter_dim=scatter_dim)
    return eager.start(request, x, group).wait()


class _Request(Request):
    def move(self, shape: Shape, lengths: Sizes, group: ProcessGroup | None) -> moves.Move:
        return AllToAll(*astuple(cast(moves.AllToAll, super().move(shape, lengths, group))))


class AllToAll(moves.AllToAll):
    """Named as its base is, because the header of a backward pass holds the name."""

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        start = self._to_tokens if self.gather_dim == _TOKENS else self._to_heads
        return start(x.resolve_neg(), group)

    def _to_tokens(self, x: Tensor, group: ProcessGroup) -> Handle:
        layout, output = _layout(x.shape, self.leaving, x.dtype), self.empty_output(x)
        sent = pack(layout, _tensors(x))
        arriving = cut(output.shape, _TOKENS, self.arriving).counts
        transfer = transport.all_to_all(group, output, sent, arriving, layout.sizes)
        return Handle(output, transfer)

    def _to_heads(self, x: Tensor, group: ProcessGroup) -> Handle:
        leaving = cut(x.shape, _TOKENS, self.leaving).counts
        rows, batch, *rest = self.output_shape(x.shape)
        output = x.new_empty(batch, rows, *rest).transpose(0, 1)
        if not x.is_contiguous():
            x = pack(_layout(x.shape, (x.shape[_HEADS],), x.dtype), _tensors(x))
        layout = _layout(output.shape, self.arriving, x.dtype)
        received = x.new_empty(layout.numel)
        transfer = transport.all_to_all(group, received, x, layout.sizes, leaving)
        return Handle(output, transfer, lambda: unpack(layout, received, _tensors(output)))

    def adjoint(self) -> moves.Move:
        return AllToAll(self.gather_dim, self.arriving, self.scatter_dim, self.leaving, self.rank)


@functools.lru_cache(maxsize=64)
def _layout(shape: tuple[int, ...], heads: Sizes, dtype: torch.dtype) -> Layout:
    """A [rows, B, N, heads, D] tensor as blocks of so many heads each."""
    rows, batch, count, _, width = shape
    blocks = [Block(range(rows), span, span) for span in consecutive(heads)]
    return Layout(blocks, batch, (width, width, width) if count == 3 else (width, 0, 0), dtype)


def _tensors(x: Tensor) -> Tensors:
    return cast(Tensors, (*x.transpose(0, 1).unbind(2), None, None)[:3])
