"""One rank's kernel calls: which part of which buffer each one reads and writes."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from seqweave.plan.messages import Message
from seqweave.plan.pattern import Band, Native, split_for_kernel
from seqweave.plan.shards import locate, overlap
from seqweave.plan.work import Problem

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


def tiles(
    problem: Problem,
    inbound: list[Message],
    outbound: list[Message],
    rank: int,
    native: Native,
) -> Iterator[Tile]:
    if not problem.batch:
        return
    q_sources = [message for message in inbound if message.slabs[rank].q_heads]
    kv_sources = [message for message in inbound if message.slabs[rank].kv_heads]
    for q, out in product(q_sources, outbound):
        if q.chunk != out.chunk:
            continue
        for kv in kv_sources:
            for heads in _uniform_groups(problem, q.slabs[rank].q_heads, kv.slabs[rank].kv_heads):
                for band, documents in _bands(problem, q, kv, out, rank, native):
                    yield Tile(
                        heads,
                        band,
                        documents,
                        band.keys != problem.pattern.seen_by(band.rows),
                        _region(q, rank, band.rows, heads, "q_heads"),
                        _region(kv, rank, band.keys, problem.kv_heads_of(heads), "kv_heads"),
                        _region(out, rank, band.rows, heads, "q_heads"),
                    )


def _uniform_groups(problem: Problem, q_heads: range, kv_heads: range) -> list[range]:
    """The query heads that read `kv_heads`, in runs that a grouped-head kernel pairs rightly."""
    group = problem.heads // problem.kv_heads
    heads = overlap(q_heads, range(kv_heads.start * group, kv_heads.stop * group))
    if not heads:
        return []
    aligned = -(-heads.start // group) * group, heads.stop // group * group
    edges = sorted({heads.start, heads.stop, *(edge for edge in aligned if edge in heads)})
    return [range(a, b) for a, b in pairwise(edges)]


def _bands(
    problem: Problem, q: Message, kv: Message, out: Message, rank: int, native: Native
) -> Iterator[tuple[Band, tuple[int, ...]]]:
    pattern = problem.pattern
    packs = (
        native.documents and pattern.high in (None, 0) and (native.windows or pattern.low is None)
    )
    for q_rows, out_rows, keys in product(*(m.slabs[rank].rows for m in (q, out, kv))):
        runs = [rows := overlap(q_rows, out_rows)]
        if packs and len(edges := pattern.whole_documents(overlap(rows, keys))) > 2:
            for start in range(0, len(edges) - 1, MAX_DOCUMENTS):
                some = edges[start : start + MAX_DOCUMENTS + 1]
                span = range(some[0], some[-1])
                yield Band(span, span, pattern.low, pattern.high), some
            runs = [range(rows.start, edges[0]), range(edges[-1], rows.stop)]
        for band in (band for run in runs for band in pattern.bands(run, keys)):
            yield from ((piece, ()) for piece in split_for_kernel(band, native))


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
