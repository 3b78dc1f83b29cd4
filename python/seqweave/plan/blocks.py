"""Masks given as blocks of rows and keys, and their union as bands that do not overlap."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.bands import Band

# Of blocks, each counted once for every first or last row of a block that lies within its rows.
MAX_CROSSINGS = 2**20

Stripe = tuple[range, list[Band]]  # some rows, and bands over all of them, from left to right


class MaskBlock(NamedTuple):
    """Rows that see some keys. If `causal`, the last row sees them all, and each row before it
    one fewer."""

    row_start: int
    row_stop: int
    key_start: int
    key_stop: int
    causal: bool = False


class _Span(NamedTuple):
    """Row i sees the keys from `start` up to `stop + slope * i`."""

    start: int
    stop: int
    slope: int

    def end(self, row: int) -> int:
        return self.stop + self.slope * row


def stripes(blocks: Sequence[MaskBlock], rows: int, cuts: Sequence[int] = ()) -> list[Stripe]:
    """All `rows`, in as few stripes as can be, none of which crosses one of `cuts`."""
    waiting = sorted((b for b in blocks if b.row_start < b.row_stop), reverse=True)
    edges = sorted({0, rows, *cuts, *(edge for block in waiting for edge in block[:2])})
    place = {edge: index for index, edge in enumerate(edges)}
    if sum(place[block.row_stop] - place[block.row_start] for block in waiting) > MAX_CROSSINGS:
        raise ValueError(
            f"the blocks cross each other's first and last rows more than {MAX_CROSSINGS:,} "
            "times: give each run of rows its own blocks, as wide as they can be"
        )
    fixed, active = set(cuts), []
    found: list[tuple[range, list[_Span]]] = []
    for start, stop in pairwise(edges):
        while waiting and waiting[-1].row_start == start:
            active.append(waiting.pop())
        active = [block for block in active if block.row_stop > start]
        for run, spans in _unions(range(start, stop), sorted(map(_span, active))):
            if found and found[-1][1] == spans and run.start not in fixed:
                run = range(found.pop()[0].start, run.stop)
            found.append((run, spans))
    return [(run, [_band(run, span) for span in spans]) for run, spans in found]


def _span(block: MaskBlock) -> _Span:
    if block.causal:
        return _Span(block.key_start, block.key_stop - block.row_stop + 1, 1)
    return _Span(block.key_start, block.key_stop, 0)


def _band(rows: range, span: _Span) -> Band:
    keys = range(span.start, span.end(rows.stop - 1))
    return Band(rows, keys, None, span.stop - 1 if span.slope else None)


def _unions(rows: range, spans: list[_Span]) -> Iterator[tuple[range, list[_Span]]]:
    """The union keeps its form until a diagonal meets a vertical edge."""
    verticals = {span.start for span in spans} | {span.stop for span in spans if not span.slope}
    diagonals = {span.stop for span in spans if span.slope}
    meetings = {key - stop + 1 for stop in diagonals for key in verticals}
    edges = sorted({rows.start, rows.stop, *(row for row in meetings if row in rows)})
    for start, stop in pairwise(edges):
        joined: list[_Span] = []
        for span in (span for span in spans if span.end(start) > span.start):
            if not joined or span.start > joined[-1].end(start):
                joined.append(span)
            elif (span.end(start), -span.slope) > (joined[-1].end(start), -joined[-1].slope):
                joined[-1] = span._replace(start=joined[-1].start)
        yield range(start, stop), joined
