"""Stands in for `ulysses.py` and `util.py` in Wan 2.2's `wan/distributed`. The group is the world.

Shapes: B batch, s this rank's tokens, H heads, D head width. Gradients are right when averaged over
all ranks, as DDP and FSDP do.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.attention.api import attention
from seqweave.collectives.request import place_in
from seqweave.compiling import between_graphs
from seqweave.dropin._shared import or_world, refuse, start_process_group
from seqweave.group import Group
from seqweave.ranks.agreement import agree


def init_distributed_group() -> None:
    start_process_group()


def get_rank() -> int:
    return place_in(dist.group.WORLD)[0]


def get_world_size() -> int:
    return place_in(dist.group.WORLD)[1]


def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int, group: Group = None) -> Tensor:
    return collectives.all_to_all(x, scatter_dim, gather_dim, or_world(group))


def all_gather(tensor: Tensor) -> list[Tensor]:
    return list(gather_forward(tensor.unsqueeze(0), 0).unbind())


def gather_forward(input: Tensor, dim: int) -> Tensor:
    return collectives.all_gather(input, dim, dist.group.WORLD)


def distributed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_lens: Tensor | Sequence[int] | None,
    window_size: Sequence[int] = (-1, -1),
) -> Tensor:
    """On [B, s, H, D]. Sample b's keys are the first `seq_lens[b]` tokens of the whole sequence."""
    group = dist.group.WORLD
    own_keys, mask = _real_keys(k, seq_lens, group)
    keys, values = k[:, :own_keys].to(v.dtype), v[:, :own_keys]
    output = attention(q.to(v.dtype), keys, values, group, attn_mask=mask, window=window_size)
    return output.to(q.dtype)


@between_graphs
def _real_keys(
    k: Tensor, seq_lens: Tensor | Sequence[int] | None, group: ProcessGroup | None
) -> tuple[int | None, Tensor | None]:
    """How many of this rank's keys some sample reads, and a mask if the samples differ.

    Cutting the padding off is cheaper than masking it, and is all that a batch of one needs.
    """
    name, (rank, size) = "distributed_attention", place_in(group)
    try:
        batch, shards = k.shape[0], [k.shape[1]]
        lengths = None if seq_lens is None else [int(length) for length in seq_lens]
        if lengths is not None and len(lengths) != batch:
            raise ValueError(f"seq_lens must hold a length for each of {batch} samples: {lengths}")
    except Exception as error:  # whatever an odd argument raises, the peers must hear of it
        refuse(group, name, error)
    if group is not None and size > 1:
        shards = [length for (length,) in agree(group, name, {"seq_lens": lengths}, shards)]
    if not lengths:
        return None, None
    shortest, longest = min(lengths), max(lengths)
    if shortest < 0 or longest > sum(shards):
        raise ValueError(f"seq_lens must be between 0 and the {sum(shards)} keys, not {lengths}")
    mask = None
    if shortest < longest:
        mask = (torch.arange(longest) < torch.tensor(lengths).view(-1, 1, 1, 1)).to(k.device)
    return max(longest - sum(shards[:rank]), 0), mask
