"""The order of sends, waits and kernel calls, which depends on the pipeline alone.

    link     in 0 | in 1   | in 2, out 0 | in 3, out 1 | out 2  | out 3
    compute   own | attn 0 | attn 1      | attn 2      | attn 3 | own

A plan fills it with messages and tiles, and the cost model with their times. Backward runs it from
last to first, with starts and waits changing places.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from seqweave.plan.problem import Pipeline

OWN = 0  # the part that needs no link


class Slot(NamedTuple):
    """A chunk's inputs or outputs, or a part of them."""

    inbound: bool
    chunk: int
    part: int | None  # None where the chunk travels whole


class Event(NamedTuple):
    kind: Literal["start", "wait", "attend"]
    slot: Slot  # An "attend" follows an inbound slot, or finishes an outbound one.


class Timeline:
    def __init__(
        self, depth: int, first: int, last: int, parts: int, ahead: int, is_frugal: bool
    ) -> None:
        def slots(inbound: bool, chunk: int, is_cut: bool) -> list[Slot]:
            return [Slot(inbound, chunk, part) for part in (range(parts) if is_cut else [None])]

        # By chunk.
        self.inbound = [slots(True, chunk, chunk < first) for chunk in range(depth)]
        self.outbound = [slots(False, chunk, chunk >= depth - last) for chunk in range(depth)]
        arrivals = sorted((s for of in self.inbound for s in of), key=lambda slot: slot.part != OWN)
        self._arrival = {slot: index for index, slot in enumerate(arrivals)}
        self.events = list(_with_transfers(list(self._computation(arrivals)), ahead, is_frugal))
        self._places = {e.slot: index for index, e in enumerate(self.events) if e.kind == "attend"}

    def place(self, q: Slot, kv: Slot, out: Slot) -> int:
        """The event in which a tile runs: as soon as its inputs are in, unless they are the
        chunk's last. Those tiles run output by output, so that each can leave at once."""
        ready = q if self._arrival[q] > self._arrival[kv] else kv
        return self._places[out if ready == self.inbound[out.chunk][-1] else ready]

    def _computation(self, arrivals: list[Slot]) -> Iterator[Event]:
        for slot in arrivals:
            yield Event("wait", slot)
            if slot == self.inbound[slot.chunk][-1]:
                yield from _finishing([s for s in self.outbound[slot.chunk] if s.part != OWN])
            yield Event("attend", slot)
        # Kept back to cover the last sends.
        yield from _finishing([s for of in self.outbound for s in of if s.part == OWN])


def timeline(pipeline: Pipeline, depth: int) -> Timeline:
    edges = pipeline.first, pipeline.last, pipeline.parts
    return _cached(depth, *edges, pipeline.ahead, pipeline.strip > 0)


_cached = lru_cache(maxsize=1024)(Timeline)


def _finishing(slots: list[Slot]) -> Iterator[Event]:
    for slot in slots:
        yield from (Event("attend", slot), Event("start", slot))


def _with_transfers(computation: list[Event], ahead: int, is_frugal: bool) -> Iterator[Event]:
    """Start inbound slots `ahead` chunks early, and wait for outbound ones as many late."""
    unsent = deque(slot for kind, slot in computation if kind == "wait" and slot.part != OWN)
    unfinished: deque[Slot] = deque()
    for event in computation:
        kind, slot = event
        if kind == "wait":
            reach = ahead + (0 if slot.part == OWN else slot.chunk)
            while unsent and unsent[0].chunk <= reach:
                yield Event("start", unsent.popleft())
            if slot.part == OWN:
                yield Event("start", slot)
        yield event
        if kind == "start" and slot.part == OWN:
            yield Event("wait", slot)
        elif kind == "start":
            unfinished.append(slot)
            # Once every input is on its way, waiting would free memory that nothing needs.
            # Backward, though, starts at once on all that forward has left to the end.
            while (unsent or is_frugal) and unfinished[0].chunk <= slot.chunk - ahead:
                yield Event("wait", unfinished.popleft())
    yield from (Event("wait", slot) for slot in unfinished)
