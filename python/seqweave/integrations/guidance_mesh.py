"""The groups of a 2-D mesh of guidance by sequence."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from seqweave.group import Group, check_membership
from seqweave.ranks.own_groups import group_among


@dataclass(frozen=True)
class GuidanceMesh:
    """This rank's groups in a 2-D mesh. Each row is a lane, which runs one pass at a time."""

    whole: ProcessGroup
    across: ProcessGroup  # one rank of each lane
    lane: ProcessGroup

    def __deepcopy__(self, memo: object) -> "GuidanceMesh":
        return self


# By a mesh's first dimension's group, so that they end with it, and then by the mesh's ranks.
_WHOLE_GROUPS: WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]]
_WHOLE_GROUPS = WeakKeyDictionary()


def resolve_guidance(group: Group) -> GuidanceMesh | None:
    """The groups of a mesh of guidance by sequence, or None if `group` is one for `resolve`."""
    if not isinstance(group, DeviceMesh) or group.ndim == 1:
        return None
    if group.ndim != 2:
        raise ValueError(
            "a pipeline takes a 1-D DeviceMesh, or a 2-D one of guidance by sequence, but this "
            f'one has shape {tuple(group.shape)}: pass a part of it, such as mesh["cfg", "sp"]'
        )
    check_membership(group)
    across, lane = group.get_group(0), group.get_group(1)
    ranks = tuple(sorted(group.mesh.flatten().tolist()))
    if len(ranks) == dist.get_world_size():
        assert dist.group.WORLD is not None
        return GuidanceMesh(dist.group.WORLD, across, lane)
    made = _WHOLE_GROUPS.setdefault(across, {})
    if ranks not in made:  # The ranks outside the mesh need not come here.
        made[ranks] = group_among(list(ranks), across)
    return GuidanceMesh(made[ranks], across, lane)
