"""xfuser's global sequence-parallel group, which the `xfuser` and `diffsynth` drop-ins share."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import collectives
from seqweave.collectives.request import place_in
from seqweave.ranks.agreement import agree

_group: ProcessGroup | None = None


@dataclass(frozen=True)
class GlobalGroup:
    """What model code uses of xfuser's group object."""

    device_group: ProcessGroup | None

    def all_gather(self, input_: Tensor, dim: int = 0) -> Tensor:
        return collectives.all_gather(input_, dim, self.device_group)


def form_groups(size: int, operation: str) -> None:
    """Of `size` consecutive ranks each. All ranks call it."""
    global _group
    world = dist.group.WORLD
    assert world is not None
    agree(world, operation, {"sp_size": size})
    if size < 1 or world.size() % size:
        raise ValueError(f"sp_size {size} does not divide the world of {world.size()} ranks")
    _group = world if size == world.size() else dist.new_subgroups(size)[0]


def current_group() -> ProcessGroup | None:
    return _group


def get_sp_group() -> GlobalGroup:
    return GlobalGroup(_group)


def get_sequence_parallel_rank() -> int:
    return place_in(_group)[0]


def get_sequence_parallel_world_size() -> int:
    return place_in(_group)[1]


def get_data_parallel_rank() -> int:
    return place_in(dist.group.WORLD)[0] // get_sequence_parallel_world_size()


def get_data_parallel_world_size() -> int:
    return place_in(dist.group.WORLD)[1] // get_sequence_parallel_world_size()
