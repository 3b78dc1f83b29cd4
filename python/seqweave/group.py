"""What the `group` argument accepts."""

from typing import TypeAlias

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
        check_membership(group)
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


def check_membership(mesh: DeviceMesh) -> None:
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not a member of the DeviceMesh passed as group")
