"""Each rank's shares, cut into chunks of heads and rows, in the order it computes them."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from math import ceil, floor
from typing import NamedTuple

from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Pipeline, Problem
from seqweave.plan.rows import NOTHING, Rows, consecutive, count, overlap, shard_sizes, take, union
from seqweave.plan.shares import RowGroup, Share, row_groups, shares


class Chunk(NamedTuple):
    """Some rows of some heads, and the keys that it is the first of its share to read."""

    heads: range = NOTHING
    rows: Rows = ()
    share: int = -1  # among its rank's
    kv_heads: range = NOTHING
    keys: Rows = ()


def divide(problem: Problem, pipeline: Pipeline) -> list[list[Chunk]]:
    """By rank, padded with empty chunks to one length. Those of one index travel together."""
    groups, by_rank = row_groups(problem, pipeline.row_groups), shares(problem, pipeline.division)
    strips = _strips(groups, pipeline.strip)
    work = [_chunks(problem, pipeline, groups, strips, mine) for mine in by_rank]
    depth = max(map(len, work))
    if any(len(mine) > 1 for mine in by_rank):
        return [_spread(problem.pattern, chunks, depth) for chunks in work]
    return [chunks + [Chunk()] * (depth - len(chunks)) for chunks in work]


def cut_heads(heads: range, pieces: int, taper: bool, group_size: int) -> list[range]:
    """Between key heads, where there are enough of them."""
    pieces = min(pieces, len(heads))
    if not pieces:
        return []
    if taper and pieces >= 3:
        edge = max(1, len(heads) // (2 * pieces))
        sizes = [edge, *shard_sizes(len(heads) - 2 * edge, pieces - 2), edge]
        return consecutive(sizes, heads.start)
    first, last = heads[0] // group_size, heads[-1] // group_size
    unit, start, units = group_size, first * group_size, last - first + 1
    if units < pieces:
        unit, start, units = 1, heads.start, len(heads)
    sizes = [unit * n for n in shard_sizes(units, pieces)[::-1]]  # short first: its arrival shows
    return [overlap(run, heads) for run in consecutive(sizes, start)]


def _strips(groups: list[RowGroup], most: int) -> list[list[Rows]]:
    """By group. Each gets as many, some perhaps empty, so that ranks change heads together."""
    if not most:
        return [[group.rows] for group in groups]
    starts = range(0, max(count(group.rows) for group in groups), most)
    return [[take(group.rows, range(at, at + most)) for at in starts] for group in groups]


def _chunks(
    problem: Problem,
    pipeline: Pipeline,
    groups: list[RowGroup],
    strips: list[list[Rows]],
    mine: list[Share],
) -> list[Chunk]:
    costs = [groups[share.group].work(*share[1:]) for share in mine]
    pieces = [pipeline.chunks]
    if len(mine) > 1:
        pieces = [max(1, round(pipeline.chunks * cost / sum(costs))) for cost in costs]
        pieces[0] = max(pieces[0], min(pipeline.chunks, 2))
    own, *borrowed = (
        list(_with_keys(problem, index, _cut(problem, strips[share.group], share, n, pipeline)))
        for index, (share, n) in enumerate(zip(mine, pieces, strict=True))
    )
    # Its own work covers the arrival of what a rank borrows, and the return.
    half = (len(own) + 1) // 2
    return [*own[:half], *chain(*borrowed), *own[half:]]


def _cut(
    problem: Problem, strips: list[Rows], share: Share, pieces: int, pipeline: Pipeline
) -> list[tuple[range, Rows]]:
    """Whole heads, then up to two that it has only some rows of: the same part of each strip."""
    pattern = problem.pattern
    if not any(strips):
        return []

    def place(rows: Rows, head: int, edge: float) -> int:
        fraction = edge - head
        if not 0 < fraction < 1:
            return count(rows) * (fraction >= 1)
        area = fraction * pattern.area_of(rows, head)
        return bisect_left(
            range(count(rows)), area, key=lambda n: pattern.area_of(take(rows, range(n)), head)
        )

    def part(rows: Rows, head: int) -> Rows:
        return take(rows, range(place(rows, head, share.start), place(rows, head, share.stop)))

    whole, touched = range(ceil(share.start), floor(share.stop)), share.touched_heads
    ends = [
        (range(head, head + 1), [part(rows, head) for rows in strips])
        for head in sorted({*touched[:1], *touched[-1:]})
        if head not in whole
    ]
    ends.sort(key=lambda end: -sum(map(pattern.area_of, end[1])))
    runs = cut_heads(whole, pieces, pipeline.taper, problem.group_size)
    cuts = [(heads, strips) for heads in runs] + [end for end in ends if any(end[1])]
    return [(heads, rows) for heads, of_heads in cuts for rows in of_heads]


def _with_keys(problem: Problem, share: int, cuts: list[tuple[range, Rows]]) -> Iterator[Chunk]:
    """A key head comes once, with just the keys that the share's rows of it read."""
    fetched: set[int] = set()
    for heads, rows in cuts:
        needed = problem.kv_heads_of(heads)
        new = [head for head in needed if head not in fetched]
        fetched.update(new)
        if not new:
            yield Chunk(heads, rows, share)
            continue
        readers = {other for of, other in cuts if new[0] in problem.kv_heads_of(of)}
        keys = problem.pattern.seen_by(rows if len(readers) == 1 else union(chain(*readers)))
        yield Chunk(heads, rows, share, range(new[0], new[-1] + 1), keys)


def _spread(pattern: Pattern, chunks: list[Chunk], depth: int) -> list[Chunk]:
    """Put each chunk at the index that the other ranks reach at about the same time."""
    costs = [len(chunk.heads) * pattern.area_of(chunk.rows) for chunk in chunks]
    placed: list[Chunk] = []
    for index, chunk in enumerate(chunks):
        due = round(depth * sum(costs[:index]) / (sum(costs) or 1))
        due = min(due, depth - len(chunks) + index)
        placed += [Chunk()] * (due - len(placed)) + [chunk]
    return placed + [Chunk()] * (depth - len(placed))
