"""The backend's collectives. Where a failure may have to be made up for, each start is noted."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.ranks.ledger import Entry
from seqweave.ranks.peers import KNOWN, Peers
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
    return _start("all_gather", group, (recv, send))


def reduce_scatter(group: ProcessGroup, recv: Tensor, send: Tensor) -> Transfer:
    return _start("reduce_scatter", group, (recv, send))


def all_reduce(group: ProcessGroup, buffer: Tensor, op: str) -> Transfer:
    return _start("all_reduce", group, (buffer,), op)


def broadcast(group: ProcessGroup, buffer: Tensor, src: int) -> Transfer:
    return _start("broadcast", group, (buffer,), src)


def _start(name: str, group: ProcessGroup, buffers: Sequence[Tensor], *arguments: Any) -> Transfer:
    start = partial(getattr(backend.transport(), name), group, *buffers, *arguments)
    peers = KNOWN.get(group)
    if peers is None or not peers.stretches:
        handle: Transfer = start()
        return handle
    entry = Entry(name, buffers[0].dtype, [x.numel() for x in buffers], arguments)
    return _Watched(peers.start(entry, buffers[0], start), peers)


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
