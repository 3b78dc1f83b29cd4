"""Stands in for `parallel.py` of the MiniMax video VAE. Every backward sums over ranks.

Shapes: B batch, S all tokens, s this rank's tokens, H heads, D head width, P ranks.
"""

import math
import os
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from seqweave import collectives
from seqweave.collectives.request import place_in
from seqweave.compiling import between_graphs
from seqweave.dropin._shared import or_world, refuse
from seqweave.group import Group, resolve
from seqweave.ranks.agreement import share

_OPS = (
    (ReduceOp.SUM, "sum"),
    (ReduceOp.AVG, "mean"),
    (ReduceOp.MAX, "max"),
    (ReduceOp.MIN, "min"),
    (ReduceOp.PRODUCT, "product"),
)

_state: dict[str, Any] = {}


def get_parallel_state() -> dict[str, Any]:
    """The caller fills in `sp_enabled`, `sp_size`, `sp_rank` and `sp_process_group`."""
    return _state


def get_group_rank(group_size: int) -> int:
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    return rank % group_size


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    group = or_world(group)
    joined = collectives.all_gather(tensor.unsqueeze(0), 0, group)
    return _pieces(joined, [tensor.shape] * len(joined))


@between_graphs
def all_gather_var_shape(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    group = or_world(group)
    shapes = [tensor.shape] if group is None else share(group, tensor.shape)
    return _pieces(collectives.all_gather(tensor.flatten(), 0, group), shapes)


def all_reduce(input_: Tensor, op: Any, group: Group) -> Tensor:
    group = or_world(group)
    name = next((name for known, name in _OPS if op == known), None)
    if name is None:
        message = f"op must be ReduceOp.SUM, AVG, MAX, MIN or PRODUCT, not {op!r}"
        refuse(group, "all_reduce", ValueError(message))
    return collectives.all_reduce(input_, group, op=name)


def all_to_all_single(input: Tensor, group: Group = None) -> Tensor:
    group = or_world(group)
    _, size = place_in(group)
    if size == 1:
        return input
    if input.dim() == 0 or len(input) % size:
        message = f"dimension 0 of {list(input.shape)} does not divide over {size} ranks"
        refuse(group, "all_to_all", ValueError(message))
    return collectives.all_to_all(input, 0, 0, group)


def get_subseq(input: Tensor, sp_size: int | None = None) -> Tensor:
    size = _size(sp_size)
    if size == 1:
        return input
    length, left_over = divmod(input.shape[1], size)
    if left_over:
        raise ValueError(f"dimension 1 of {list(input.shape)} is not divisible by sp_size {size}")
    rank = _from_state("sp_rank", size)
    return input.narrow(1, (get_group_rank(size) if rank is None else rank) * length, length)


def gather_subseq(
    input: Tensor, sp_size: int | None = None, local_process_group: Group = None
) -> Tensor:
    size = _size(sp_size)
    if size == 1:
        return input
    if sp_size is None or local_process_group is None:
        local_process_group = _from_state("sp_process_group", size)
    group = or_world(local_process_group)
    if (found := place_in(group)[1]) != size:
        refuse(group, "all_gather", ValueError(f"sp_size is {size}, but the group's is {found}"))
    return collectives.all_gather(input, 1, group)


def all_to_all_4D(
    input: Tensor, scatter_idx: int = 2, gather_idx: int = 1, group: Group = None
) -> Tensor:
    """(2, 1) takes [B, s, H, D] to [B, S, H / P, D], and (1, 2) takes it back."""
    name, group = "all_to_all", resolve(group)
    if input.dim() != 4:
        refuse(group, name, AssertionError(f"input must be 4D, not {list(input.shape)}"))
    if group is None or group.size() == 1:
        return input
    if (scatter_idx, gather_idx) not in ((2, 1), (1, 2)):
        message = f"scatter_idx, gather_idx must be 2, 1 or 1, 2, not {scatter_idx}, {gather_idx}"
        refuse(group, name, RuntimeError(message))
    return collectives.all_to_all(input, scatter_idx, gather_idx, group)


def exchange_borders(
    input_: Tensor,
    padding: int,
    pad_mode: str,
    sp_rank: int,
    sp_size: int,
    group: Group,
    dim: int = -1,
    async_op: bool = False,
) -> Tensor:
    """This rank's window of the whole tensor, padded on both sides of `dim`.

    The result is finished whatever `async_op` says.
    """
    group = _halo_group(group, sp_rank, sp_size)
    return collectives.halo_pad(input_, dim, (padding, padding), group, mode=pad_mode)


def exchange_strides(
    input_: Tensor,
    pad_mode: str,
    sp_rank: int,
    sp_size: int,
    group: Group,
    dim: int = -1,
    async_op: bool = False,
) -> Tensor:
    """This rank's window of `F.pad(whole, (0, 1, 0, 1))`, for a 3x3 convolution of stride 2.

    The result is finished whatever `async_op` says.
    """
    group = _halo_group(group, sp_rank, sp_size)
    if dim not in (-1, -2) or input_.dim() not in (4, 5):
        message = (
            "exchange_strides needs dim -1 or -2 and an input of 4 or 5 dimensions, "
            f"not {dim} and {list(input_.shape)}"
        )
        refuse(group, "halo_pad", ValueError(message))
    if input_.shape[dim] % 2 and sp_rank < sp_size - 1:
        message = (
            f"exchange_strides got the odd length {input_.shape[dim]} on rank {sp_rank}, which "
            "would misalign the stride on later ranks; only the last rank's may be odd"
        )
        refuse(group, "halo_pad", ValueError(message))
    window = collectives.halo_pad(input_, dim, (0, 1), group, mode=pad_mode)
    return collectives.halo_pad(window, -2 if dim == -1 else -1, (0, 1), None, mode=pad_mode)


def _size(sp_size: int | None) -> int:
    if sp_size is not None:
        return sp_size
    return _state["sp_size"] if _state.get("sp_enabled") else 1


def _from_state(key: str, sp_size: int) -> Any:
    return _state.get(key) if _state.get("sp_size") == sp_size else None


def _pieces(joined: Tensor, shapes: list[Any]) -> tuple[Tensor, ...]:
    # Unlike split's, these pieces may be written in place, which is safe as nothing keeps `joined`.
    pieces = joined.flatten().unsafe_split_with_sizes([math.prod(shape) for shape in shapes])
    return tuple(piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))


def _halo_group(group: Group, sp_rank: int, sp_size: int) -> ProcessGroup | None:
    if (sp_rank, sp_size) == (0, 1):
        return None
    group = or_world(group)
    rank, size = place_in(group)
    if (rank, size) != (sp_rank, sp_size):
        message = f"sp_rank, sp_size are {sp_rank}, {sp_size}, but the group's are {rank}, {size}"
        refuse(group, "halo_pad", ValueError(message))
    return group
