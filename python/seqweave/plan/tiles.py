"""One rank's kernel calls: which part of which buffer each one reads and writes."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from seqweave.plan.bands import Band, Native, split_for_kernel
from seqweave.plan.messages import Message
from seqweave.plan.packs import Heads, KernelCall, packed_bands, packed_documents, without_stairs
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Problem
from seqweave.plan.rows import Rows, intersect, locate, overlap
from seqweave.plan.sparsity import SparsePattern
from seqweave.plan.timeline import Slot, Timeline
from seqweave.plan.work import Chunk


class Region(NamedTuple):
    """Rows and heads within this rank's slab of a message."""

    message: Message
    rows: slice
    heads: slice
    is_whole: bool


class Tile(NamedTuple):
    heads: range
    band: Band
    partial: bool  # its rows see more keys in another tile, so the two are merged
    documents: tuple[int, ...]  # as in a KernelCall
    key_documents: tuple[int, ...]
    joined: tuple[Rows, Rows] | None
    q: Region
    kv: Region
    out: Region

    @property
    def runs(self) -> tuple[Rows, Rows]:
        """Its rows and its keys, in the whole sequence."""
        return self.joined or ((self.band.rows,), (self.band.keys,))


def tiles(
    problem: Problem,
    chunks: list[Chunk],
    line: Timeline,
    by_slot: dict[Slot, list[Message]],
    rank: int,
    native: Native,
    most_keys: int,
) -> Iterator[Tile]:
    def holding(slots: list[Slot], field: str) -> list[Message]:
        return [m for slot in slots for m in by_slot[slot] if getattr(m.slabs[rank], field)]

    calls: dict[tuple[Rows, Rows, Rows, int], list[KernelCall]] = {}  # Most chunks are alike.
    kv_sources: dict[int, list[Message]] = {}
    for index, chunk in enumerate(chunks if problem.batch else ()):
        keys = kv_sources.setdefault(chunk.share, [])
        keys += holding(line.inbound[index], "kv_heads")
        queries, outs = (holding(x[index], "q_heads") for x in (line.inbound, line.outbound))
        for q, out, kv in product(queries, outs, keys):
            for heads in _uniform_groups(problem, chunk.heads, kv.slabs[rank].kv_heads):
                span = q.slabs[rank].rows, out.slabs[rank].rows, kv.slabs[rank].rows, len(heads)
                if span not in calls:
                    calls[span] = list(_calls(problem, *span, native, most_keys))
                for call in calls[span]:
                    rows, seen = call.joined or ((call.band.rows,), (call.band.keys,))
                    yield Tile(
                        heads,
                        *call,
                        _region(q, rank, rows, heads, "q_heads"),
                        _region(kv, rank, seen, problem.kv_heads_of(heads), "kv_heads"),
                        _region(out, rank, rows, heads, "q_heads"),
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


def _calls(
    problem: Problem, q: Rows, out: Rows, keys: Rows, count: int, native: Native, most_keys: int
) -> Iterator[KernelCall]:
    """For the rows that two slabs share, and `count` heads."""
    pattern, heads = problem.pattern, Heads(count, max(problem.widths))
    joins = native.joins and pattern.is_causal and not most_keys
    for rows in _side_by_side(intersect(q, out), (q, out)):
        if isinstance(pattern, SparsePattern):
            yield from _of_blocks(pattern.seen_by(rows), rows, keys)
        elif joins and len(rows) > 1 and rows == keys:
            span = range(sum(map(len, rows)))
            band = Band(span, span, None, 0)
            yield KernelCall(band, band.area < pattern.area_of(rows), joined=(rows, keys))
        else:
            yield from _of_runs(pattern, rows, keys, heads, native, most_keys)


def _of_blocks(seen: Rows, rows: Rows, keys: Rows) -> Iterator[KernelCall]:
    """One call, in which the kernel skips the empty blocks."""
    if read := intersect(seen, keys):
        span = intersect(keys, (range(read[0].start, read[-1].stop),))
        band = Band(range(sum(map(len, rows))), range(sum(map(len, span))))
        yield KernelCall(band, read != seen, joined=(rows, span))


def _side_by_side(rows: Rows, slabs: tuple[Rows, ...]) -> Iterator[Rows]:
    """`rows` in sets that have no gap in any of the slabs."""
    apart = (
        at
        for at, (a, b) in enumerate(pairwise(rows), 1)
        if any(intersect(slab, (range(a.stop, b.start),)) for slab in slabs)
    )
    return (rows[a:b] for a, b in pairwise([0, *apart, len(rows)]) if a < b)


def _of_runs(
    pattern: Pattern, rows: Rows, keys: Rows, heads: Heads, native: Native, most_keys: int
) -> Iterator[KernelCall]:
    for run, some_keys in _rectangles(pattern, rows, keys, most_keys * native.merges):
        edges = pattern.whole_documents(overlap(run, some_keys)) if native.documents else ()
        start, loose = run.start, []
        for call in packed_documents(pattern, edges, native, heads):
            yield call
            loose.append(range(start, call.band.rows.start))
            start = call.band.rows.stop
        for rest in *loose, range(start, run.stop):
            bands = pattern.bands(rest, some_keys)
            if native.bands and pattern.blocks is not None:
                calls = _split(pattern, without_stairs(bands, pattern.low), native)
                yield from packed_bands(list(calls), heads)
            else:
                yield from _split(pattern, bands, native)


def _rectangles(
    pattern: Pattern, rows: Rows, keys: Rows, most_keys: int
) -> Iterator[tuple[range, range]]:
    """Keys are cut in step with the rows, which leaves one causal square and equal full ones."""
    for run, some_keys in product(rows, keys):
        if not most_keys:
            yield run, some_keys
        elif seen := intersect(pattern.seen_by((run,)), (some_keys,)):
            span = range(seen[0].start, seen[-1].stop)
            first = span.start - (span.start - run.start) % most_keys
            for start in range(first, span.stop, most_keys):
                yield run, overlap(span, range(start, start + most_keys))


def _split(pattern: Pattern, bands: Iterator[Band], native: Native) -> Iterator[KernelCall]:
    for band in bands:
        for piece in split_for_kernel(band, native):
            yield KernelCall(piece, piece.area < pattern.area_of((piece.rows,)))


def _region(message: Message, rank: int, rows: Rows, heads: range, field: str) -> Region:
    slab = message.slabs[rank]
    held: range = getattr(slab, field)
    start = locate(rows[0], slab.rows).start
    return Region(
        message,
        slice(start, start + sum(map(len, rows))),
        slice(heads.start - held.start, heads.stop - held.start),
        rows == slab.rows and heads == held,
    )
