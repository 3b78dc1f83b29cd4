"""What the `group` argument accepts."""

from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import GroupMember, ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = ProcessGroup | DeviceMesh | None


def resolve(group: Group) -> ProcessGroup | None:
    """Give the process group behind `group`, or None for "not parallel"."""
    if group is None or isinstance(group, ProcessGroup):
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D DeviceMesh, but this one has shape {tuple(group.shape)}: "
                'pass the dimension that splits the sequence, such as mesh["sp"]. '
                "Only a diffusers pipeline takes two dimensions, guidance by sequence"
            )
        _check_membership(group)
        return group.get_group()
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the process group passed as group")
    raise TypeError(
        f"group must be a ProcessGroup, a 1-D DeviceMesh or None, not {type(group).__name__}"
    )


def resolve_parallel(group: Group) -> ProcessGroup | None:
    """As `resolve`, but a group of one rank is "not parallel" too."""
    resolved = resolve(group)
    return None if resolved is None or resolved.size() == 1 else resolved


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
    _check_membership(group)
    across, lane = group.get_group(0), group.get_group(1)
    ranks = tuple(sorted(group.mesh.flatten().tolist()))
    if len(ranks) == dist.get_world_size():
        assert dist.group.WORLD is not None
        return GuidanceMesh(dist.group.WORLD, across, lane)
    made = _WHOLE_GROUPS.setdefault(across, {})
    if ranks not in made:  # The ranks outside the mesh need not come here.
        made[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
    return GuidanceMesh(made[ranks], across, lane)


def _check_membership(mesh: DeviceMesh) -> None:
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not a member of the DeviceMesh passed as group")
