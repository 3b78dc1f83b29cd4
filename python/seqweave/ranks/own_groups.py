"""Process groups that seqweave makes for itself, and the NCCL communicator that its data takes.

On the caller's communicator, a transfer would queue behind FSDP's prefetch, start after attention's
blocks, and take multiprocessors that a persistent kernel holds. `docs/training.md` says why the two
cannot deadlock.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from seqweave.ranks import meeting
from seqweave.torch_private import (
    backend_of,
    devices_of,
    end_with,
    is_nccl,
    nccl_backend,
    timeout_of,
    unlisted_group,
)
from seqweave_ops import backend

# That a transfer may use, and that a kernel which would hold them all leaves free.
MULTIPROCESSORS = 16
_CUDA = torch.device("cuda")
_MADE: WeakSet[ProcessGroup] = WeakSet()


def wants_communicator(group: ProcessGroup) -> bool:
    """Another framework's subclass does more in its collectives, so it keeps them."""
    is_plain = type(group) is ProcessGroup and group not in _MADE
    return is_plain and _CUDA in devices_of(group) and is_nccl(backend_of(group, _CUDA))


def communicator_beside(group: ProcessGroup, device: torch.device) -> ProcessGroup:
    """Connected for each kind of collective, while memory is still free. Blocks until all come."""
    store, rank, size = meeting.store_of(group, "nccl"), group.rank(), group.size()
    own = unlisted_group(store, rank, size, {"cuda": _nccl(group, store, rank, size)})
    end_with(group, backend_of(own, _CUDA))
    for transfer in _each_kind(own, device):
        transfer.wait()
    return own


def group_among(members: list[int], like: ProcessGroup) -> ProcessGroup:
    """Of these global ranks, which alone call this. It has `like`'s devices and lifetime."""
    store = meeting.store_among(members, -1, "group")
    rank, size = members.index(dist.get_rank()), len(members)
    gloo = meeting.connect_gloo(store, rank, size, timeout_of(like))[0]
    backends = {device.type: gloo for device in devices_of(like)}
    if wants_communicator(like):
        backends["cuda"] = _nccl(like, store, rank, size)
        end_with(like, backends["cuda"])
    made = unlisted_group(store, rank, size, backends)
    meeting.UNLISTED[made] = members, -1
    _MADE.add(made)
    return made


def _nccl(like: ProcessGroup, store: Store, rank: int, size: int) -> Any:
    theirs = backend_of(like, _CUDA)
    return nccl_backend(theirs, dist.PrefixStore("cuda", store), rank, size, MULTIPROCESSORS)


def _each_kind(group: ProcessGroup, device: torch.device) -> Iterator[backend.Transfer]:
    start, ones = backend.transport(), [1] * group.size()
    zeros = partial(torch.zeros, device=device, dtype=torch.float32)
    yield start.all_to_all(group, zeros(len(ones)), zeros(len(ones)), ones, ones)
    yield start.all_gather(group, zeros(len(ones)), zeros(1))
    yield start.reduce_scatter(group, zeros(1), zeros(len(ones)))
    yield start.all_reduce(group, zeros(1), "sum")
    yield start.broadcast(group, zeros(1), 0)
