"""One rank's kernel calls: which part of which buffer each one reads and writes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from seqweave.plan.bands import Band, Native, split_for_kernel
from seqweave.plan.messages import Message
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Problem
from seqweave.plan.rows import Rows, intersect, locate, overlap
from seqweave.plan.timeline import Slot, Timeline
from seqweave.plan.work import Chunk

# In one packed call. FlashAttention's grid and its backward's padding grow with each.
MAX_DOCUMENTS = 1024


class Region(NamedTuple):
    """Rows and heads within this rank's slab of a message."""

    message: Message
    rows: slice
    heads: slice
    is_whole: bool


class Tile(NamedTuple):
    heads: range
    band: Band
    documents: tuple[int, ...]  # their boundaries, if the band holds several
    partial: bool  # its rows see more keys in another tile, so the two are merged
    q: Region
    kv: Region
    out: Region


Call = tuple[Band, tuple[int, ...], bool]  # as in a Tile


def tiles(
    problem: Problem,
    chunks: list[Chunk],
    line: Timeline,
    by_slot: dict[Slot, list[Message]],
    rank: int,
    native: Native,
) -> Iterator[Tile]:
    def holding(slots: list[Slot], field: str) -> list[Message]:
        return [m for slot in slots for m in by_slot[slot] if getattr(m.slabs[rank], field)]

    calls: dict[tuple[Rows, Rows], list[Call]] = {}  # Chunks differ mostly in their heads.
    kv_sources: dict[int, list[Message]] = {}
    for index, chunk in enumerate(chunks if problem.batch else ()):
        keys = kv_sources.setdefault(chunk.share, [])
        keys += holding(line.inbound[index], "kv_heads")
        queries, outs = (holding(x[index], "q_heads") for x in (line.inbound, line.outbound))
        for q, out, kv in product(queries, outs, keys):
            for heads in _uniform_groups(problem, chunk.heads, kv.slabs[rank].kv_heads):
                span = intersect(q.slabs[rank].rows, out.slabs[rank].rows), kv.slabs[rank].rows
                if span not in calls:
                    calls[span] = list(_calls(problem.pattern, *span, native))
                for band, documents, partial in calls[span]:
                    yield Tile(
                        heads,
                        band,
                        documents,
                        partial,
                        _region(q, rank, band.rows, heads, "q_heads"),
                        _region(kv, rank, band.keys, problem.kv_heads_of(heads), "kv_heads"),
                        _region(out, rank, band.rows, heads, "q_heads"),
                    )


def _uniform_groups(problem: Problem, q_heads: range, kv_heads: range) -> list[range]:
    """The query heads that read `kv_heads`, in runs that a grouped-head kernel pairs rightly."""
    group = problem.group_size
    heads = overlap(q_heads, range(kv_heads.start * group, kv_heads.stop * group))
    if not heads:
        return []
    aligned = -(-heads.start // group) * group, heads.stop // group * group
    edges = sorted({heads.start, heads.stop, *(edge for edge in aligned if edge in heads)})
    return [range(a, b) for a, b in pairwise(edges)]


def _calls(pattern: Pattern, rows: Rows, keys: Rows, native: Native) -> Iterator[Call]:
    for run, some_keys in product(rows, keys):
        edges = pattern.whole_documents(overlap(run, some_keys)) if native.documents else ()
        start, loose = run.start, []
        for band, documents in _packed(pattern, edges, native):
            yield band, documents, False
            loose.append(range(start, band.rows.start))
            start = band.rows.stop
        for rest in *loose, range(start, run.stop):
            for band in pattern.bands(rest, some_keys):
                for piece in split_for_kernel(band, native):
                    yield piece, (), (piece.keys,) != pattern.seen_by((piece.rows,))


def _packed(
    pattern: Pattern, edges: Sequence[int], native: Native
) -> Iterator[tuple[Band, tuple[int, ...]]]:
    """Runs of documents, without those that a window cuts in a way that the kernel cannot."""
    if len(edges) < 3:
        return
    low = pattern.low if native.windows and not pattern.high else None
    high = None if pattern.high else pattern.high
    bounds = (pattern.low, low), (pattern.high, high)
    reaches = [abs(bound) for bound, kept in bounds if kept is None and bound is not None]
    too_long = np.flatnonzero(np.diff(edges) > min(reaches) + 1).tolist() if reaches else []
    for before, after in pairwise([-1, *too_long, len(edges) - 1]):
        for first in range(before + 1, after - 1, MAX_DOCUMENTS):
            some = tuple(edges[first : min(first + MAX_DOCUMENTS, after) + 1])
            span = range(some[0], some[-1])
            yield Band(span, span, low, high), some


def _region(message: Message, rank: int, rows: range, heads: range, field: str) -> Region:
    slab = message.slabs[rank]
    held: range = getattr(slab, field)
    place = locate(rows, slab.rows)
    return Region(
        message,
        slice(place.start, place.stop),
        slice(heads.start - held.start, heads.stop - held.start),
        (rows,) == slab.rows and heads == held,
    )
