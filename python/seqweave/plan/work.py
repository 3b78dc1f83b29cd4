"""The attention to be done, and its division into each rank's chunks of heads and rows."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.pattern import Pattern
from seqweave.plan.shards import NOTHING, Sharding, consecutive, shard_sizes


@dataclass(frozen=True)
class Problem:
    """Everything about one call that shapes the plan. Equal on all ranks."""

    batch: int
    heads: int
    kv_heads: int
    widths: tuple[int, int, int]  # of a q, k and v head
    queries: Sharding
    keys: Sharding
    pattern: Pattern

    @property
    def ranks(self) -> int:
        return len(self.queries.sizes)

    def kv_heads_of(self, heads: range) -> range:
        group = self.heads // self.kv_heads
        return range(heads[0] // group, heads[-1] // group + 1) if heads else NOTHING


@dataclass(frozen=True)
class Pipeline:
    """How the work is cut and how far the exchange runs ahead. The default is the serial exchange.

    chunks: the most chunks that a rank's whole heads are cut into.
    ahead: chunks that are sent ahead of the one being computed.
    taper: make the first and the last chunk short.
    share_heads: where heads do not divide, split some between ranks by query rows.
    first, last: how many leading chunks arrive, and trailing chunks leave, in parts.
    parts: how many. One part is this rank's own rows, which need no link.
    """

    chunks: int = 1
    ahead: int = 1
    taper: bool = False
    share_heads: bool = False
    first: int = 0
    last: int = 0
    parts: int = 2

    def __post_init__(self) -> None:
        least = {"chunks": 1, "ahead": 1, "first": 0, "last": 0, "parts": 2}
        for name, bound in least.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < bound:
                raise ValueError(f"Pipeline's {name} must be an integer >= {bound}, got {value!r}")
        if self.parts > MAX_PARTS:
            raise ValueError(f"Pipeline's parts must be at most {MAX_PARTS}, got {self.parts}")

    @property
    def cuts_rows(self) -> bool:
        return self.share_heads or self.first > 0 or self.last > 0


# Kernel calls grow with the square of the parts, and the gain is gone long before this.
MAX_PARTS = 8


class Chunk(NamedTuple):
    heads: range
    rows: range


def divide(problem: Problem, pipeline: Pipeline) -> list[list[Chunk]]:
    """Each rank's chunks in the order it computes them, padded with empty ones to one length."""
    every_row = range(problem.queries.total)
    if pipeline.share_heads and problem.pattern.area(len(every_row)):
        shares = _equal_costs(problem)
    else:
        shares = [(run, []) for run in consecutive(shard_sizes(problem.heads, problem.ranks))]
    work = [
        [Chunk(heads, every_row) for heads in _cut_heads(whole, pipeline)] + partial
        for whole, partial in shares
    ]
    depth = max(map(len, work))
    return [chunks + [Chunk(NOTHING, NOTHING)] * (depth - len(chunks)) for chunks in work]


def _equal_costs(problem: Problem) -> list[tuple[range, list[Chunk]]]:
    """Lay all (head, row) pairs in a line and cut it evenly: whole heads, and up to two ends."""
    rows, pattern, ranks = problem.queries.total, problem.pattern, problem.ranks
    head_cost = pattern.area(rows)

    def position(rank: int) -> tuple[int, int]:
        head, fraction = divmod(rank * problem.heads, ranks)
        row = bisect_left(range(rows), head_cost * fraction // ranks, key=pattern.area)
        return (head + 1, 0) if row == rows else (head, row)

    shares = []
    for (first, start), (last, stop) in pairwise(map(position, range(ranks + 1))):
        if first == last:
            ends = [(first, range(start, stop))]
        else:
            ends = [(first, range(start, rows) if start else NOTHING), (last, range(stop))]
        partial = [Chunk(range(head, head + 1), run) for head, run in ends if run]
        partial.sort(
            key=lambda chunk: pattern.area(chunk.rows.start) - pattern.area(chunk.rows.stop)
        )
        shares.append((range(first + (start > 0), last), partial))
    return shares


def _cut_heads(heads: range, pipeline: Pipeline) -> list[range]:
    chunks = min(pipeline.chunks, len(heads))
    if not chunks:
        return []
    if pipeline.taper and chunks >= 3:
        edge = max(1, len(heads) // (2 * chunks))
        sizes = [edge, *shard_sizes(len(heads) - 2 * edge, chunks - 2), edge]
    else:
        sizes = shard_sizes(len(heads), chunks)[::-1]  # short first: its arrival is exposed
    return consecutive(sizes, heads.start)
