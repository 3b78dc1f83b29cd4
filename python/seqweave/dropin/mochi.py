"""Stands in for `context_parallel.py` of Mochi and Pusa.

Shapes: B batch, S all tokens, s this rank's tokens, H heads, D head width, P ranks.
`group=None` is the module's group; with none set, the functions only reshape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives.request import place_in
from seqweave.dropin._shared import gather_then_slice, or_world, refuse
from seqweave.group import Group, resolve_parallel

_group: ProcessGroup | None = None


def set_cp_group(cp_group: Group, ranks: Sequence[int], global_rank: int) -> None:
    global _group
    if _group is not None:
        raise RuntimeError("the context-parallel group is already initialized")
    group = or_world(cp_group)
    rank, size = place_in(group)
    if len(ranks) != size:
        raise AssertionError(f"the group has {size} ranks, but ranks is {list(ranks)}")
    if ranks[rank] != global_rank:
        raise AssertionError(
            f"this is rank {rank} of the group, but {global_rank} is not there in {list(ranks)}"
        )
    _group = group


def get_cp_group() -> ProcessGroup:
    if _group is None:
        raise RuntimeError("the context-parallel group is not initialized: call set_cp_group")
    return _group


def get_cp_rank_size() -> tuple[int, int]:
    return place_in(_group)


def is_cp_active() -> bool:
    return _group is not None


def local_shard(x: Tensor, dim: int = 2) -> Tensor:
    rank, size = get_cp_rank_size()
    return x if size == 1 else x.tensor_split(size, dim)[rank]


def all_gather(tensor: Tensor, group: Group = None) -> Tensor:
    """Join on dimension 0. Backward slices: sum parameter gradients, as DDP's mean gives 1/P."""
    peers = _peers(group)
    return tensor if peers is None else gather_then_slice(tensor, 0, peers)


def all_to_all_collect_tokens(x: Tensor, num_heads: int, group: Group = None) -> Tensor:
    """[B, s, 3 * H * D], packed as (qkv, head, D), to [3, B, S, H / P, D]."""
    name, peers = "all_to_all", _peers(group)
    _, size = place_in(peers)
    if num_heads < 1 or num_heads % size:
        refuse(peers, name, AssertionError(f"{num_heads} heads do not divide over {size} ranks"))
    if x.dim() != 3 or x.shape[2] % (3 * num_heads):
        message = f"x must be [B, s, 3 * {num_heads} * D], not {list(x.shape)}"
        refuse(peers, name, ValueError(message))
    qkv = x.unflatten(2, (3, num_heads, x.shape[2] // (3 * num_heads)))
    return (qkv if peers is None else collectives.all_to_all(qkv, 3, 1, peers)).movedim(2, 0)


def all_to_all_collect_heads(x: Tensor, group: Group = None) -> Tensor:
    """[B, S, H / P, D] to [B, s, H * D], with the tokens cut as `local_shard` cuts them."""
    name, peers = "all_to_all", _peers(group)
    if x.dim() != 4:
        refuse(peers, name, ValueError(f"x must be [B, S, H / P, D], not {list(x.shape)}"))
    return (x if peers is None else collectives.all_to_all(x, 1, 2, peers)).flatten(2)


# Callers use only `apply`. The ranks agree outside a Function, where grad mode can still be seen.
class CollectTokens(torch.autograd.Function):
    @staticmethod
    def apply(qkv: Tensor, group: Group, num_heads: int) -> Tensor:  # type: ignore[override]
        return all_to_all_collect_tokens(qkv, num_heads, group)


class CollectHeads(torch.autograd.Function):
    apply = staticmethod(all_to_all_collect_heads)


class AllGatherIntoTensorFunction(torch.autograd.Function):
    @staticmethod
    def apply(x: Tensor, reduce_dtype: object, group: Group) -> Tensor:  # type: ignore[override]
        return all_gather(x, group)


def _peers(group: Group) -> ProcessGroup | None:
    """The group to exchange over, or None where this rank is alone."""
    return resolve_parallel(_group if group is None else group)
