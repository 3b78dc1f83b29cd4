"""A gloo group beside the caller's, on which ranks talk without synchronising a GPU."""

import contextlib
import json
import struct
from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum
from itertools import starmap
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from seqweave.torch_private import backend_of, devices_of, set_timeout, timeout_in

MAX_LENGTHS = 13

# A digest of the call, the rank's Status, how many lengths follow, and the lengths.
_HEADER = struct.Struct(f"<16sii{MAX_LENGTHS}q")
_UNUSED_TAG = 0x5EC0


class Status(IntEnum):
    FINE = 0
    REFUSES = 1  # its arguments
    FAILED = 2


class Header(NamedTuple):
    digest: bytes = b""
    status: int = Status.FINE
    lengths: Sequence[int] = ()


class SideGroup:
    """Every exchange starts with a round of fixed-size headers, so any two can meet safely."""

    def __init__(self, group: ProcessGroup) -> None:
        rank, self._size = group.rank(), group.size()
        self._options = backend_of(group, devices_of(group)[0]).options
        self._timeout = timeout_in(self._options)
        # dist.new_group would need the ranks outside the group to call it too.
        store = dist.PrefixStore(f"seqweave/{self._size}", group.get_group_store())
        # A destroyed group leaves its addresses in the store, and a later one may get its name.
        self.store = dist.PrefixStore(str(store.add(f"generation/{rank}", 1)), store)
        try:
            self._gloo: Any = dist.ProcessGroupGloo(self.store, rank, self._size, self._timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "seqweave could not connect the gloo group on which ranks compare their arguments. "
                "Every rank of the group must make this call; if they all do, set "
                "GLOO_SOCKET_IFNAME to a network interface on which they reach each other. "
                f"gloo said: {error}"
            ) from error
        # Kept between rounds: making tensors would cost as much as the rest of the host's work.
        self._sent, self._received = (bytearray(_HEADER.size * self._size) for _ in range(2))
        self._tensors = _as_tensor(self._received), _as_tensor(self._sent)
        self._works: list[Any] = []  # one for each round since `begin`

    def begin(self) -> None:
        self._works.clear()

    @property
    def rounds_sent(self) -> int:
        return len(self._works)

    def gather_headers(self, header: Header) -> list[Header]:
        if timeout_in(self._options) != self._timeout:
            self._timeout = timeout_in(self._options)
            set_timeout(self._gloo, self._timeout)
        digest, status, lengths = header
        padding = [0] * (MAX_LENGTHS - len(lengths))
        self._sent[:] = _HEADER.pack(digest, status, len(lengths), *lengths, *padding) * self._size
        # An all-to-all is one hop, where gloo's all-gather goes round a ring. Started and stored
        # from C, so that no interrupt falls between the two.
        self._works.extend(starmap(self._gloo.alltoall_base, [(*self._tensors, [], [])]))
        return self.last_headers()

    def last_headers(self) -> list[Header]:
        self._works[-1].wait()
        return [Header(h[0], h[1], h[3 : 3 + h[2]]) for h in _HEADER.iter_unpack(self._received)]

    def gather_json(self, value: Any) -> list[Any]:
        """Only for ranks that a round of headers has shown to be at the same point."""
        text = json.dumps(value).encode()
        width = max(h.lengths[0] for h in self.gather_headers(Header(lengths=[len(text)])))
        sent, received = bytearray(text.ljust(width) * self._size), bytearray(width * self._size)
        self._gloo.alltoall_base(_as_tensor(received), _as_tensor(sent), [], []).wait()
        return [json.loads(received[at : at + width]) for at in range(0, len(received), width)]

    def broadcast(self, buffer: torch.Tensor, src: int) -> None:
        self._gloo.broadcast(buffer, src).wait()

    def disconnect(self) -> None:
        disconnect(self._gloo)


def disconnect(backend: Any) -> None:
    """End this rank's connections, so that whatever waits on them raises."""
    with contextlib.suppress(RuntimeError):
        if backend.name() != "gloo":
            backend.abort()
            return
        # gloo's abort does nothing, but a receive that times out closes all of a rank's sockets.
        backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG).wait(
            timedelta(milliseconds=1)
        )


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
