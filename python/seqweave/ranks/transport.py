"""The backend's collectives. Where a failure may have to be made up for, each start is noted."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.randomness import is_capturing
from seqweave.ranks.agreement import together
from seqweave.ranks.ledger import Entry
from seqweave.ranks.own_groups import communicator_beside
from seqweave.ranks.peers import KNOWN, Peers, peers_of
from seqweave.torch_private import without_dispatch_modes
from seqweave_ops import backend
from seqweave_ops.backend import Transfer


def all_to_all(
    group: ProcessGroup,
    recv: Tensor,
    send: Tensor,
    recv_counts: Sequence[int],
    send_counts: Sequence[int],
) -> Transfer:
    return _start("all_to_all", group, (recv, send), recv_counts, send_counts)


def all_gather(group: ProcessGroup, recv: Tensor, send: Tensor) -> Transfer:
    if type(group) is not ProcessGroup:  # Subclasses seldom have the gather into one buffer.
        counts = [send.numel()] * group.size()
        return all_to_all(group, recv, send.flatten().repeat(group.size()), counts, counts)
    return _start("all_gather", group, (recv, send))


def reduce_scatter(group: ProcessGroup, recv: Tensor, send: Tensor) -> Transfer:
    return _start("reduce_scatter", group, (recv, send))


def all_reduce(group: ProcessGroup, buffer: Tensor, op: str) -> Transfer:
    return _start("all_reduce", group, (buffer,), op)


def broadcast(group: ProcessGroup, buffer: Tensor, src: int) -> Transfer:
    return _start("broadcast", group, (buffer,), src)


def _start(name: str, group: ProcessGroup, buffers: Sequence[Tensor], *arguments: Any) -> Transfer:
    peers = KNOWN.get(group)
    if buffers[0].is_cuda:
        peers = peers or peers_of(group)
        if peers.lacks_communicator and not is_capturing():
            _connect(group, peers, buffers[0].device)
        group = peers.communicator or group
    start = partial(getattr(backend.transport(), name), group, *buffers, *arguments)
    if peers is None or not peers.stretches:
        handle: Transfer = start()
        return handle
    entry = Entry(name, buffers[0].dtype, [x.numel() for x in buffers], arguments)
    return _Watched(peers.start(entry, buffers[0], start), peers)


def _connect(group: ProcessGroup, peers: Peers, device: torch.device) -> None:
    def connect() -> None:
        with without_dispatch_modes():
            peers.use_communicator(communicator_beside(group, device), device)

    if peers.stretches:
        together(group, "connecting NCCL", connect)
    else:
        connect()


class _Watched:
    """A transfer that a failed peer may have filled with scratch data, or cut off."""

    def __init__(self, handle: Transfer, peers: Peers) -> None:
        self._handle = handle
        self._peers = peers

    def wait(self) -> Tensor:
        try:
            return self._handle.wait()
        finally:
            self._peers.raise_if_failed()

    def is_completed(self) -> bool:
        return self._handle.is_completed()
