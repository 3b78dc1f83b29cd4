"""The collectives that a rank has started, so that after a failure the others can catch up.

A collective that some ranks have started cannot be cancelled. So the ranks that are behind start
it too, on scratch buffers, and then all have made the same calls on the group.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.torch_private import collectives_issued
from seqweave_ops import backend

# A GPU's launch queue keeps a rank from running further ahead than this.
_MOST_ENTRIES = 4096

Gather = Callable[[Any], list[Any]]


class Entry(NamedTuple):
    collective: str  # a method of the Transport
    dtype: Any
    numels: Sequence[int]  # of its buffers
    arguments: Sequence[Any]

    @property
    def scratch_bytes(self) -> int:
        return sum(_aligned(numel * self.dtype.itemsize) for numel in self.numels)


class Ledger:
    """Of one backend. Positions count all its collectives, not only seqweave's."""

    def __init__(
        self, group_backend: Any, device: torch.device, carrier: ProcessGroup | None = None
    ) -> None:
        """`carrier` is the group on which they start, unless that is the caller's."""
        self.backend = group_backend
        self.device = device
        self.starting: int | None = None  # the count before a start that has not returned
        self._carrier = carrier
        self._noted = 0  # in place of the backend's count, where it keeps none
        self._counts = False
        with suppress(RuntimeError):
            self._counts = group_backend is not None and collectives_issued(group_backend) >= 0
        self._entries: deque[tuple[int, Entry]] = deque(maxlen=_MOST_ENTRIES)
        self._origin = 0

    def clear(self) -> None:
        """At a point that all ranks have reached."""
        self._entries.clear()
        self._origin = self._issued()

    def note(self, entry: Entry) -> None:
        """Before the start. If that then fails, the position does not move past the entry."""
        self._entries.append((self._position(), entry))
        self.starting = self._issued()
        self._noted += 1

    def is_settled(self) -> bool:
        """Whether the position counts the start that another thread may be blocked in."""
        return (starting := self.starting) is None or self._issued() > starting

    def catch_up(self, group: ProcessGroup, gather: Gather) -> str | None:
        """Bring all ranks level, or say why that cannot be done. Collective."""
        positions = gather(self._position())
        own = positions[group.rank()]
        if len(set(positions)) == 1:
            return None
        ahead = {
            at: entry._replace(dtype=str(entry.dtype).removeprefix("torch."))
            for at, entry in self._entries
            if min(positions) <= at < own
        }
        known = gather(ahead)
        missing = []
        for at in range(min(positions), max(positions)):
            theirs = {r: known[r].get(str(at)) for r, last in enumerate(positions) if at < last}
            if None in theirs.values():
                return "other code, such as DDP, had used it more on some ranks than on others"
            if at >= own:
                missing.append(_counterpart(theirs, group))
        scratch = self._scratch(max((entry.scratch_bytes for entry in missing), default=0))
        if not all(gather(scratch is not None)) or scratch is None:
            return "there was no memory to finish the exchanges that were under way"
        while missing and self.starting is not None:  # That ends as the ranks behind catch up.
            time.sleep(0.001)
        for entry in missing:
            start = getattr(backend.transport(), entry.collective)
            start(self._carrier or group, *_buffers(entry, scratch), *entry.arguments).wait()
        return None

    def _position(self) -> int:
        return self._issued() - self._origin

    def _issued(self) -> int:
        return collectives_issued(self.backend) if self._counts else self._noted

    def _scratch(self, nbytes: int) -> Tensor | None:
        try:
            return torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        except RuntimeError:
            return None


def _counterpart(theirs: dict[int, Any], group: ProcessGroup) -> Entry:
    """This rank's side of a collective, from the entries of the ranks that have started it."""
    collective, dtype, numels, arguments = next(iter(theirs.values()))
    if collective == "all_to_all":  # Two ranks that are both behind send each other nothing.
        arguments = [
            [theirs[p][3][side][group.rank()] if p in theirs else 0 for p in range(group.size())]
            for side in (1, 0)
        ]
        numels = [sum(counts) for counts in arguments]
    return Entry(collective, getattr(torch, dtype), numels, arguments)


def _buffers(entry: Entry, scratch: Tensor) -> list[Tensor]:
    sizes = [_aligned(numel * entry.dtype.itemsize) for numel in entry.numels]
    pieces = scratch[: sum(sizes)].split_with_sizes(sizes)
    return [x.view(entry.dtype)[:numel] for x, numel in zip(pieces, entry.numels, strict=True)]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16
