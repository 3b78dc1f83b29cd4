"""Stands in for `context_parallel.py` of Cosmos-Predict2.5. Megatron is not required."""

import math
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives.request import place_in
from seqweave.compiling import between_graphs
from seqweave.dropin._shared import gather_then_slice, or_world, refuse
from seqweave.group import Group, resolve
from seqweave.ranks.agreement import agree

USE_MEGATRON = "megatron.core" in sys.modules or bool(
    find_spec("megatron") and find_spec("megatron.core")
)


def split_inputs_cp(x: Tensor, seq_dim: int, cp_group: Group) -> Tensor:
    """A copy of this rank's equal block."""
    rank, size = place_in(or_world(cp_group))
    if x.shape[seq_dim] % size:
        raise AssertionError(f"length {x.shape[seq_dim]} cannot divide over cp_size {size}")
    return x.tensor_split(size, seq_dim)[rank].clone(memory_format=torch.contiguous_format)


def cat_outputs_cp(x: Tensor, seq_dim: int, cp_group: Group) -> Tensor:
    """Join, with no gradient."""
    return collectives.all_gather(x.detach(), seq_dim, or_world(cp_group))


def cat_outputs_cp_with_grad(x: Tensor, seq_dim: int, cp_group: Group) -> Tensor:
    """Join. Backward slices: sum parameter gradients, as DDP's mean gives 1/P of them."""
    return gather_then_slice(x, seq_dim, or_world(cp_group))


@between_graphs
def robust_broadcast(tensor: Tensor, src: int, pg: Group, is_check_shape: bool = False) -> Tensor:
    """The tensor of the global rank `src`, whatever placeholder the others pass."""
    group = or_world(pg)
    members = [0] if group is None else dist.get_process_group_ranks(group)
    if src not in members:
        message = f"src is a global rank, and {src} is not one of the group's {members}"
        refuse(group, "broadcast", ValueError(message))
    if is_check_shape and group is not None:
        dimensions = tensor.dim() if isinstance(tensor, Tensor) else None
        agree(group, "robust_broadcast", {"the number of dimensions": dimensions})
    return _from_rank(tensor, members.index(src), group)


@between_graphs
def broadcast(item: Any, process_group: Group = None) -> Any:
    """The tensor, picklable object or None of the group's lowest global rank."""
    group = resolve(process_group)
    if group is None:
        return item
    members = dist.get_process_group_ranks(group)
    return _from_rank(item, members.index(min(members)), group)


def broadcast_split_tensor(
    tensor: Tensor | None, seq_dim: int, process_group: Group = None
) -> Tensor | None:
    tensor = broadcast(tensor, process_group)
    if tensor is None or process_group is None:
        return tensor
    return split_inputs_cp(tensor, seq_dim, process_group)


def find_split(
    shape_tensor: Sequence[int],
    cp_size: int,
    patch_values: Sequence[int] = (1, 2, 2),
    view_factor: int = 1,
) -> torch.Size:
    """The [T, H, W] per view to which a rank reshapes its flat split of [B, C, (T H W)]."""
    _, _, frames, height, width = shape_tensor
    if min(cp_size, view_factor, *patch_values) < 1:
        raise ValueError(
            "cp_size, patch_values and view_factor must be positive, "
            f"not {cp_size}, {patch_values} and {view_factor}"
        )
    if frames % view_factor:
        raise AssertionError(f"{frames} frames do not divide into {view_factor} views")
    frames //= view_factor
    by_frames = _factor(frames, patch_values[0], cp_size)
    by_height = _factor(height, patch_values[1], cp_size // by_frames)
    if by_frames * by_height != cp_size:
        raise ValueError(
            f"cannot split {frames} frames of height {height} over cp_size {cp_size} in whole "
            f"patches of {tuple(patch_values[:2])}: a factor of "
            f"{cp_size // (by_frames * by_height)} is left, and the width is never split"
        )
    if (megatron_state := sys.modules.get("megatron.core.parallel_state")) is not None:
        vars(megatron_state)["cp_size_t"] = by_frames  # Cosmos's position embeddings read it.
    return torch.Size([frames // by_frames, height // by_height, width])


def _factor(length: int, patch: int, ranks: int) -> int:
    """The most of `ranks` that share `length` in equal numbers of whole patches."""
    return 1 if length == 0 or length % patch else math.gcd(length // patch, ranks)


def _from_rank(item: Any, source: int, group: ProcessGroup | None) -> Any:
    received = collectives.broadcast(item, group, src=source)
    return item if place_in(group)[0] == source else received
