"""Stands in for `distributed_utils.py` of mamba_ssm and flash-attn.

Everything is on dimension 0, and `process_group=None` is the world. The `_raw` functions have no
autograd and compare nothing between ranks, so that an async call never waits for a peer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives.buffers import dense
from seqweave.collectives.request import place_in
from seqweave.compiling import between_graphs
from seqweave.dropin._shared import or_world, refuse
from seqweave.group import Group
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.agreement import agree
from seqweave_ops.backend import Transfer, transport

Started = tuple[Tensor, Transfer | None]


@between_graphs
def all_gather_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> Started:
    group = _required(process_group)
    output = input_.new_empty(group.size() * len(input_), *input_.shape[1:])
    return output, _finished(transport().all_gather(group, output, _buffer(input_)), async_op)


@between_graphs
def reduce_scatter_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> Started:
    group = _required(process_group)
    if len(input_) % group.size():
        raise _uneven(input_, group.size())
    output = input_.new_empty(len(input_) // group.size(), *input_.shape[1:])
    return output, _finished(transport().reduce_scatter(group, output, _buffer(input_)), async_op)


@between_graphs
def all_reduce_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> Started:
    """Sums in place if `input_` is contiguous."""
    group, output = _required(process_group), _buffer(input_)
    return output, _finished(transport().all_reduce(group, output, "sum"), async_op)


def all_gather(input_: Tensor, process_group: Group) -> Tensor:
    return collectives.all_gather(input_, 0, or_world(process_group))


def reduce_scatter(input_: Tensor, process_group: Group) -> Tensor:
    group = or_world(process_group)
    _, size = place_in(group)
    if input_.dim() and len(input_) % size:
        refuse(group, "reduce_scatter", _uneven(input_, size))
    return collectives.reduce_scatter(input_, 0, group)


def all_reduce(input_: Tensor, process_group: Group) -> Tensor:
    """A new tensor that holds the sum. Backward is the identity."""
    return _Sum.apply(input_, or_world(process_group))


# Callers use only `apply`.
class AllGatherFunc(torch.autograd.Function):
    apply = staticmethod(all_gather)


class ReduceScatterFunc(torch.autograd.Function):
    apply = staticmethod(reduce_scatter)


class AllReduceFunc(torch.autograd.Function):
    apply = staticmethod(all_reduce)


@torch.no_grad()
def sync_shared_params(model: nn.Module, process_group: Group) -> None:
    """Copy the parameters flagged `_shared_params` from the group's first rank, by name."""
    group = _required(process_group)
    for parameter in _flagged(model, "_shared_params", group, "sync_shared_params").values():
        parameter.copy_(collectives.broadcast(parameter, group, check=False))


def allreduce_sequence_parallel_grad(model: nn.Module, process_group: Group) -> None:
    """Sum the gradients of the parameters flagged `_sequence_parallel`.

    A missing gradient counts as zero, and stays missing only if no rank has it.
    """
    group = _required(process_group)
    flagged = _flagged(model, "_sequence_parallel", group, "allreduce_sequence_parallel_grad")
    collectives.sum_grads(flagged, group)


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """This rank's share of `dim`, in whole multiples and with the larger shares first."""
    sizes = shard_sizes(dim, world_size, multiple_of=multiple_of)
    if dim % multiple_of:
        raise ValueError(f"dim {dim} is not a multiple of {multiple_of}, so some would be lost")
    if not 0 <= local_rank < world_size:
        raise ValueError(f"local_rank {local_rank} is not one of {world_size} ranks")
    return sizes[local_rank]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return collectives.all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Copy.apply(grad, ctx.group), None


class _Copy(torch.autograd.Function):
    """Every rank uses the sum's one gradient, so a second derivative adds their terms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


def _required(process_group: Group) -> ProcessGroup:
    group = or_world(process_group)
    if group is None:
        raise ValueError("process_group=None is the world: call init_process_group first")
    return group


def _buffer(x: Tensor) -> Tensor:
    with torch.no_grad():
        return dense(x)


def _finished(handle: Transfer, async_op: bool) -> Transfer | None:
    if async_op:
        return handle
    handle.wait()
    return None


def _uneven(x: Tensor, ranks: int) -> AssertionError:
    return AssertionError(f"{len(x)} rows do not divide over {ranks} ranks")


def _flagged(model: nn.Module, flag: str, group: ProcessGroup, operation: str) -> dict[str, Tensor]:
    """The parameters that carry `flag`, in order of name, if all ranks have the same ones."""
    found = {name: p for name, p in model.named_parameters() if getattr(p, flag, False)}
    fields = {
        f"the parameter {name} flagged {flag}": (p.dtype, p.device.type, list(p.shape))
        for name, p in found.items()
    }
    agree(group, operation, fields)
    return {name: found[name] for name in sorted(found)}
