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
    default_store,
    devices_of,
    end_with,
    nccl_backend,
    nccl_of,
    timeout_of,
    unlisted_group,
)
from seqweave_ops import backend

# That a transfer may use, and that a kernel which would hold them all leaves free.
MULTIPROCESSORS = 16
_MADE: WeakSet[ProcessGroup] = WeakSet()


def wants_communicator(group: ProcessGroup) -> bool:
    """Another framework's subclass does more in its collectives, so it keeps them."""
    return type(group) is ProcessGroup and group not in _MADE and nccl_of(group) is not None


def communicator_beside(group: ProcessGroup, device: torch.device) -> ProcessGroup:
    """Connected for each kind of collective, while memory is still free. Blocks until all come."""
    store, rank, size = meeting.store_of(group, "nccl"), group.rank(), group.size()
    own = unlisted_group(store, rank, size, {"cuda": _nccl(group, store, rank, size, device)})
    end_with(group, backend_of(own, device))
    for transfer in _each_kind(own, device):
        transfer.wait()
    return own


def group_among(members: list[int], like: ProcessGroup) -> ProcessGroup:
    """Of these global ranks, which alone call this. It has `like`'s devices and lifetime."""
    rank, size = members.index(dist.get_rank()), len(members)
    store = meeting.fresh_store(default_store(), str(members), rank)
    gloo = meeting.connect_gloo(store, rank, size, timeout_of(like))[0]
    backends = {x.type: gloo for x in devices_of(like) if backend_of(like, x).name() == "gloo"}
    if nccl_of(like) is not None:
        device = like.bound_device_id or torch.device("cuda", torch.cuda.current_device())
        backends["cuda"] = _nccl(like, store, rank, size, device)
        end_with(like, backends["cuda"])
    if not backends:
        raise ValueError("a mesh over only some of the ranks must be on gloo or NCCL")
    made = unlisted_group(store, rank, size, backends)
    meeting.UNLISTED[made] = members
    _MADE.add(made)
    return made


def _nccl(like: ProcessGroup, store: Store, rank: int, size: int, device: torch.device) -> Any:
    store = dist.PrefixStore("cuda", store)
    return nccl_backend(nccl_of(like), store, rank, size, device, MULTIPROCESSORS)


def _each_kind(group: ProcessGroup, device: torch.device) -> Iterator[backend.Transfer]:
    start, ones = backend.transport(), [1] * group.size()
    zeros = partial(torch.zeros, device=device, dtype=torch.float32)
    yield start.all_to_all(group, zeros(len(ones)), zeros(len(ones)), ones, ones)
    yield start.all_gather(group, zeros(len(ones)), zeros(1))
    yield start.reduce_scatter(group, zeros(1), zeros(len(ones)))
    yield start.all_reduce(group, zeros(1), "sum")
    yield start.broadcast(group, zeros(1), 0)
