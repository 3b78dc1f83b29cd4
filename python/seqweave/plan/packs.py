"""Many bands as few kernel calls: joined where they line up, and packed where they are apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seqweave.plan.bands import Band, Native
from seqweave.plan.pattern import Pattern
from seqweave.plan.rows import Rows

Sides = tuple[int | None, int | None]

FEW = 3  # So many calls cost less than the merges that replacing them may bring.

# FlashAttention pads each piece of a pack by a block of rows in backward's fp32 sums, and its grid
# gives each piece as many blocks as the longest needs.
BLOCK_ROWS = 128
MAX_PADDING_BYTES = 3 * 2**30
MAX_GRID_BLOCKS = 2**19
MAX_PIECES = 2**16 - 1  # a dimension of that grid


class KernelCall(NamedTuple):
    """One kernel call. In a pack, the bounds lie as far from each piece's last corner as from the
    band's, and a piece may lack rows or keys."""

    band: Band
    partial: bool  # its rows see more keys in another call
    documents: tuple[int, ...] = ()  # the boundaries of a pack's rows
    key_documents: tuple[int, ...] = ()  # and of its keys, unless they are documents
    joined: tuple[Rows, Rows] | None = None  # rows and keys, which the band then counts from 0


class Heads(NamedTuple):
    number: int
    width: int


def packed_documents(
    pattern: Pattern, edges: Sequence[int], native: Native, heads: Heads
) -> Iterator[KernelCall]:
    """Runs of documents, without those that a window cuts in a way that the kernel cannot."""
    if len(edges) < 3:
        return
    low, high = pattern.low, pattern.high
    if not native.bands:
        low, high = low if native.windows and not high else None, None if high else high
    bounds = (pattern.low, low), (pattern.high, high)
    reaches = [abs(bound) for bound, kept in bounds if kept is None and bound is not None]
    lengths = np.diff(edges)
    too_long = np.flatnonzero(lengths > min(reaches) + 1).tolist() if reaches else []
    for before, after in pairwise([-1, *too_long, len(lengths)]):
        for run in _affordable(lengths, range(before + 1, after), heads):
            if len(run) > 1:
                span = range(edges[run.start], edges[run.stop])
                some = tuple(edges[run.start : run.stop + 1])
                yield KernelCall(Band(span, span, low, high), False, some)


def _affordable(lengths: np.ndarray, pieces: range, heads: Heads, each: int = 1) -> Iterator[range]:
    """`pieces` in runs, from first to last, within the limits. One counts `each` times."""
    most = min(MAX_PIECES, MAX_PADDING_BYTES // (4 * BLOCK_ROWS * heads.number * heads.width))
    most = max(1, most // each)
    waiting = [pieces[start : start + most] for start in reversed(range(0, len(pieces), most))]
    while waiting:
        run = waiting.pop()
        longest = int(lengths[run.start : run.stop].argmax())
        blocks = -(-int(lengths[run[longest]]) // BLOCK_ROWS) * len(run) * each * heads.number
        if blocks <= MAX_GRID_BLOCKS or len(run) == 1:
            yield run
        else:
            waiting += filter(None, (run[longest + 1 :], run[longest : longest + 1], run[:longest]))


def without_stairs(bands: Iterable[Band], low: int | None) -> Iterator[Band]:
    """The same pairs, with each staircase as one causal band and a triangle on each step.

    The steps share their keys, and so cannot be packed. The triangles can.
    """
    steps = [band for band, _ in _stacked(bands, low)]
    below = (band._replace(high=band.diagonal).crop(band.rows, band.keys) for band in steps)
    for joined, members in _stacked(below, low):
        stairs = [steps[index] for index in members]
        if len(stairs) <= FEW:
            yield from stairs
            continue
        above = (x._replace(low=x.diagonal + 1).crop(x.rows, x.keys) for x in stairs)
        yield from (band for band in (joined, *above) if band.rows)


def _stacked(bands: Iterable[Band], low: int | None) -> list[tuple[Band, list[int]]]:
    """Bands that continue each other downwards as one, each with the indices of its parts."""
    stacks: dict[int, tuple[Band, list[int]]] = {}  # by their last part
    ending: dict[tuple[int | None, ...], int] = {}  # by their last row and right edge
    for index, band in enumerate(bands):
        whole, members = band, list[int]()
        edges = (band.diagonal, 0), (None, band.keys.stop)  # a diagonal, or a column
        for edge in edges:
            if (place := ending.get((band.rows.start, *edge), -1)) in stacks:
                top = stacks[place][0]
                rows = range(top.rows.start, band.rows.stop)
                both = Band(rows, range(top.keys.start, band.keys.stop), low, edge[0])
                if all(both.crop(part.rows, both.keys) == part for part in (top, band)):
                    whole, members = both.crop(rows, both.keys), stacks.pop(place)[1]
                    break
        members.append(index)
        stacks[index] = whole, members
        ending |= {(band.rows.stop, *edge): index for edge in edges}
    return list(stacks.values())


def packed_bands(calls: list[KernelCall], heads: Heads) -> Iterator[KernelCall]:
    """Calls with like bounds share a pack, if each lies below and to the right of the last."""
    for sides, alike in _by_sides(calls).items():
        for chain in _chains(alike):
            spans = (call.band[:2] for call in chain)
            corners = np.array([[(r.start, k.start), (r.stop, k.stop)] for r, k in spans])
            starts, stops = corners[:, 0], corners[:, 1]
            gaps = starts - np.concatenate([starts[:1], stops[:-1]])
            lengths = np.maximum(stops - starts, gaps).max(axis=1)
            each = 1 + int(gaps.any(axis=0).sum())
            for run in _affordable(lengths, range(len(chain)), heads, each):
                some = chain[run.start : run.stop]
                yield from some if len(some) <= FEW else [_pack(some, sides)]


def _by_sides(calls: list[KernelCall]) -> dict[Sides, list[KernelCall]]:
    """A single row has no bounds, and joins the commonest that would hide none of its keys."""
    common = [sides for sides, _ in Counter(call.band.sides for call in calls).most_common(FEW)]
    alike = defaultdict(list)
    for call in calls:
        band = call.band
        harmless = (x for x in common if x[0] is None or x[0] >= len(band.keys) - 1)
        alike[next(harmless, band.sides) if len(band.rows) == 1 else band.sides].append(call)
    return alike


def _chains(calls: list[KernelCall]) -> list[list[KernelCall]]:
    chains: list[list[KernelCall]] = []
    # Chains by their last row until the sweep has passed it, and then by their last key.
    busy: list[tuple[int, int]] = []
    free: list[tuple[int, int]] = []
    for call in sorted(calls, key=lambda call: call.band.rows.start):
        rows, keys = call.band[:2]
        while busy and busy[0][0] <= rows.start:
            index = heappop(busy)[1]
            heappush(free, (chains[index][-1].band.keys.stop, index))
        if free and free[0][0] <= keys.start:
            index = heappop(free)[1]
        else:
            index = len(chains)
            chains.append([])
        chains[index].append(call)
        heappush(busy, (rows.stop, index))
    return chains


def _pack(calls: list[KernelCall], sides: Sides) -> KernelCall:
    """What lies between two pieces is one with only rows, and one with only keys."""
    first = calls[0].band
    corners = [(first.rows.start, first.keys.start)]
    partial = False
    for (rows, keys, *_), is_partial, *_ in calls:
        row, key = corners[-1]
        partial |= is_partial or row < rows.start
        corners += (rows.start, key), (rows.start, keys.start), (rows.stop, keys.stop)
    row_edges, key_edges = zip(*dict.fromkeys(corners), strict=True)
    band = Band(range(row_edges[0], row_edges[-1]), range(key_edges[0], key_edges[-1]))
    left, right = sides
    low = None if left is None else band.diagonal - left
    high = None if right is None else band.diagonal + right
    return KernelCall(band._replace(low=low, high=high), partial, row_edges, key_edges)
