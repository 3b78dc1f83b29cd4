"""Arithmetic on ranges of rows, and on sets of them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

Rows = tuple[range, ...]  # sorted, disjoint, none empty
NOTHING = range(0)


def shard_sizes(total: int, parts: int, *, multiple_of: int = 1) -> list[int]:
    """Lengths of `parts` shards of `total` items, cut as `torch.tensor_split` cuts.

    Each is a whole multiple of `multiple_of`, except that the last takes any remainder.
    """
    if total < 0 or parts < 1 or multiple_of < 1:
        raise ValueError(
            "shard_sizes needs total >= 0, parts >= 1 and multiple_of >= 1, "
            f"got {total}, {parts} and {multiple_of}"
        )
    units, remainder = total // multiple_of, total % multiple_of
    sizes = [(units + parts - 1 - part) // parts * multiple_of for part in range(parts)]
    sizes[-1] += remainder
    return sizes


def consecutive(sizes: Iterable[int], start: int = 0) -> list[range]:
    return [range(a, b) for a, b in pairwise(accumulate(sizes, initial=start))]


def overlap(a: range, b: range) -> range:
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    return range(start, stop) if start < stop else NOTHING


def shift(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def count(rows: Sequence[range]) -> int:
    return sum(map(len, rows))


def union(runs: Iterable[range]) -> Rows:
    """With runs that touch joined."""
    joined: list[range] = []
    for start, stop in sorted((run.start, run.stop) for run in runs if run):
        if joined and start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(stop, joined[-1].stop))
        else:
            joined.append(range(start, stop))
    return tuple(joined)


def intersect(a: Rows, b: Rows) -> Rows:
    common, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if a[i].start < b[j].stop and b[j].start < a[i].stop:
            common.append(overlap(a[i], b[j]))
        if a[i].stop < b[j].stop:
            i += 1
        else:
            j += 1
    return tuple(common)


def subtract(a: Rows, b: Rows) -> Rows:
    if not a:
        return ()
    edges = [0, *(edge for run in b for edge in (run.start, run.stop)), a[-1].stop]
    return intersect(a, tuple(filter(None, map(range, edges[::2], edges[1::2]))))


def take(rows: Sequence[range], places: range) -> Rows:
    """What lies at `places` in a buffer that holds `rows` end to end."""
    spans = consecutive(map(len, rows))
    return union(
        shift(overlap(span, places), run.start - span.start)
        for run, span in zip(rows, spans, strict=True)
    )


def locate(run: range, within: Rows) -> range:
    """Where `run` lies in a buffer that holds the ranges of `within` end to end."""
    start = sum(min(r.stop, run.start) - r.start for r in within if r.start < run.start)
    return range(start, start + len(run))
