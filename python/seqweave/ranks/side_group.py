"""A gloo group beside the caller's, on which ranks talk without synchronising a GPU."""

import contextlib
import json
import struct
from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum
from functools import lru_cache
from itertools import chain, starmap
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from seqweave.ranks import meeting
from seqweave.torch_private import set_timeout, timeout_of

MAX_LENGTHS = 13

# A digest of the call, the rank's Status, how many lengths follow, and the lengths.
_HEADER = struct.Struct(f"<16sii{MAX_LENGTHS}q")
_UNUSED_TAG = 0x5EC0
_BEGUN, _ENDED = "begun", "ended"


class Status(IntEnum):
    FINE = 0
    REFUSES = 1  # its arguments
    FAILED = 2


class Header(NamedTuple):
    digest: bytes = b""
    status: int = Status.FINE
    lengths: Sequence[int] = ()


class Round(NamedTuple):
    """What all ranks' headers say."""

    lengths: list[tuple[int, ...]]
    is_unanimous: bool
    has_failure: bool


class _Slots:
    """Bytes of one width from each rank, gathered in log2(ranks) hops.

    This rank's come first. In each hop it passes all that it has to a rank as far behind it.
    """

    def __init__(self, rank: int, size: int, width: int) -> None:
        self.buffer, self._first = bytearray(size * width), -rank % size * width
        hops = [2**n for n in range((size - 1).bit_length())]

        def moved(hop: int, first: int) -> list[torch.Tensor]:
            """With no operator, whose result `torch.func` or a mode would wrap."""
            memory = memoryview(self.buffer)[first * width :][: min(hop, size - hop) * width]
            return [torch.frombuffer(memory, dtype=torch.uint8)]

        self.sends = [(moved(n, 0), (rank - n) % size, 0) for n in hops]
        self.receives = [(moved(n, n), (rank + n) % size, 0) for n in hops]

    def in_rank_order(self) -> bytes:
        return bytes(self.buffer[self._first :] + self.buffer[: self._first])


class SideGroup:
    """Every exchange starts with a round of fixed-size headers, so any two can meet safely."""

    def __init__(self, group: ProcessGroup) -> None:
        self._place = group.rank(), group.size()
        self.store = meeting.store_of(group, "headers")
        self.timeout = timeout_of(group)
        try:
            self._gloo, self.hosts = meeting.connect_gloo(self.store, *self._place, self.timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "seqweave could not connect the gloo group on which ranks compare their arguments. "
                "Every rank of the group must make this call; if they all do, set "
                "GLOO_SOCKET_IFNAME to a network interface on which they reach each other. "
                f"The cause: {error}"
            ) from error
        # Kept between rounds: making tensors would cost as much as the rest of the host's work.
        self._headers = _Slots(*self._place, _HEADER.size)
        self._progress: list[object] = []  # of the rounds since `begin`

    def begin(self) -> None:
        self._progress.clear()

    @property
    def rounds_sent(self) -> int:
        return self._progress.count(_BEGUN)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        set_timeout(self._gloo, timeout)

    def gather_headers(self, header: Header) -> Round:
        digest, status, lengths = header
        padding = [0] * (MAX_LENGTHS - len(lengths))
        self._gather(self._headers, _HEADER.pack(digest, status, len(lengths), *lengths, *padding))
        return self.last_headers()

    def last_headers(self) -> Round:
        if self._progress[-1] is not _ENDED:
            raise RuntimeError("the last round of headers did not end")
        return _parsed(self._headers.in_rank_order())

    def gather_json(self, value: Any) -> list[Any]:
        """Only for ranks that a round of headers has shown to be at the same point."""
        text = json.dumps(value).encode()
        width = max(self.gather_headers(Header(lengths=[len(text)])).lengths)[0]
        slots = _Slots(*self._place, width)
        self._gather(slots, text.ljust(width))
        received = slots.in_rank_order()
        return [json.loads(received[at : at + width]) for at in range(0, len(received), width)]

    def broadcast(self, buffer: torch.Tensor, src: int) -> None:
        self._gloo.broadcast(buffer, src).wait()

    def disconnect(self) -> None:
        disconnect(self._gloo)

    def _gather(self, slots: _Slots, own: bytes) -> None:
        slots.buffer[: len(own)] = own
        receives = starmap(self._gloo.recv, slots.receives)
        hops = zip(receives, starmap(self._gloo.send, slots.sends), strict=True)
        waits = map(methodcaller("wait", self.timeout), chain.from_iterable(hops))
        # All of it runs from C, so that no interrupt leaves peers waiting for a later hop.
        self._progress.extend(chain([_BEGUN], waits, [_ENDED]))


@lru_cache(maxsize=16)  # A model's layers send the same few again and again.
def _parsed(received: bytes) -> Round:
    headers = list(_HEADER.iter_unpack(received))
    return Round(
        [h[3 : 3 + h[2]] for h in headers],
        all(h[:2] == (headers[0][0], Status.FINE) for h in headers),
        any(h[1] == Status.FAILED for h in headers),
    )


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
