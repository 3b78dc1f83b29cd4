"""Moves what checkpoints keep to pinned memory and back, on a side stream, behind the compute.

    forward    compute   layer 0        | layer 1         | layer 2
               copies    in 0           | kept 0, in 1    | kept 1, in 2
    backward   compute   layer 2        | layer 1         | layer 0
               copies          all of 1 |        all of 0 |

The compute stream waits for a copy before the copy's memory is freed. `record_stream` would hold
that memory back for as long as the host is ahead of the device.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from seqweave.attention.watch import Watch

_PIECE_BYTES = 1 << 26  # torch rounds pinned blocks up to a power of two.


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Stored:
    """One tensor."""

    def __init__(self, x: Tensor) -> None:
        self._copying: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None
        self._form = x.shape, x.dtype, x.device
        self._on_device: Tensor | None = x.detach().contiguous()
        self._watch: Watch | None = Watch(x) if x.is_contiguous() else None
        self._is_spoilt = False
        pieces = self._pieces()
        self._on_host = [torch.empty_like(x, device="cpu", pin_memory=True) for x in pieces]
        self._copy(self._on_host, pieces)

    def leave_device(self) -> None:
        self.wait()
        self._is_spoilt |= self._watch is not None and self._watch.saw_a_write()
        self._on_device = self._watch = None

    def fetch(self) -> None:
        if self._on_device is None:
            shape, dtype, device = self._form
            self._on_device = torch.empty(shape, dtype=dtype, device=device)
            self._copy(self._pieces(), self._on_host)

    def take(self) -> Tensor:
        self.fetch()
        x = self._on_device
        assert x is not None
        self.leave_device()
        if self._is_spoilt:
            raise RuntimeError("a checkpoint's input was written to while it was being offloaded")
        return x

    def wait(self) -> None:
        if self._copying is not None:
            (owner, done), self._copying = self._copying, None
            for stream in {owner, torch.cuda.current_stream(self._form[2])}:
                stream.wait_event(done)

    __del__ = wait

    def _pieces(self) -> tuple[Tensor, ...]:
        assert self._on_device is not None
        return self._on_device.view(-1).split(_PIECE_BYTES // self._form[1].itemsize)

    def _copy(self, targets: Any, sources: Any) -> None:
        device = self._form[2]
        owner, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(owner)
        with torch.cuda.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copying = owner, side.record_event()


_Parcel = list[weakref.ref[_Stored]]  # One checkpoint's tensors, which autograd owns.


def _alive(parcel: _Parcel) -> Iterator[_Stored]:
    return (x for reference in parcel if (x := reference()) is not None)


class Offloading:
    """Of one model's checkpoints. The last one's tensors stay, since backward needs them first."""

    def __init__(self) -> None:
        self._last: _Parcel = []

    def __deepcopy__(self, memo: object) -> "Offloading":
        return Offloading()

    def next_checkpoint(self) -> "Offloaded":
        earlier, self._last = self._last, []
        return Offloaded(self._last, earlier)


class Offloaded:
    """One checkpoint's."""

    def __init__(self, own: _Parcel, earlier: _Parcel) -> None:
        self._own, self._earlier = own, earlier
        self.fetches_at_once = True  # Otherwise someone calls `fetch_earlier` after the peak.

    @contextmanager
    def saving(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        for x in _alive(self._earlier):
            x.leave_device()

    def fetch_earlier(self, *_: object) -> None:
        for x in _alive(self._earlier):
            x.fetch()

    def _pack(self, x: Tensor) -> Tensor | _Stored:
        if type(x) is not Tensor or not (x.is_cuda and x.numel()):
            return x.detach()
        stored = _Stored(x)
        self._own.append(weakref.ref(stored))
        return stored

    def _unpack(self, stored: Tensor | _Stored) -> Tensor:
        if isinstance(stored, Tensor):
            return stored
        x = stored.take()
        if self.fetches_at_once and stored is self._own[-1]():
            self.fetch_earlier()
        return x
