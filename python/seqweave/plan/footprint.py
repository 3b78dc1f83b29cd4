"""What a division asks of the busiest ranks, counted without making its plan."""

from functools import lru_cache
from itertools import chain
from math import ceil
from operator import itemgetter
from typing import NamedTuple

from seqweave.plan.problem import Division, Problem
from seqweave.plan.rows import Rows, count, intersect, union
from seqweave.plan.shards import Sharding
from seqweave.plan.shares import row_groups, shares

MEMORY_LIMIT = 1.25  # times that of the division by heads


class Flow(NamedTuple):
    """The elements that a rank receives as a worker: the most of any rank, and the mean."""

    most: float
    mean: float


class Traffic(NamedTuple):
    """In one pass, over one kind of link."""

    q: Flow
    kv: Flow
    out: Flow


class Footprint(NamedTuple):
    """Each figure is the largest of any rank's."""

    work: float  # attending pairs, over all heads
    busiest: tuple[tuple[float, float], ...]  # pairs and rows, of those with the most of either
    lent_work: float  # the part of it that lies in rows of other ranks, from 0 to 1
    slack: float  # the part of it that the busiest borrower does not have to do
    heads: float
    rows: int  # of a head
    pieces: int  # the fewest chunks
    q: float  # elements that a worker holds
    kv: float
    out: float
    kept: float  # elements that stay in memory for backward, with the call's result
    refetches: bool  # whether backward fetches the keys again, in place of keeping them
    near: Traffic  # within a machine
    far: Traffic


@lru_cache(maxsize=128)
def footprint(problem: Problem, division: Division, hosts: tuple[int, ...] = ()) -> Footprint:
    """`hosts` numbers each rank's machine, where there are several."""
    groups, by_rank = row_groups(problem, division.row_groups), shares(problem, division)
    q_width, k_width, v_width = (problem.batch * width for width in problem.widths)
    kv_width, size = k_width + v_width, problem.group_size
    counts = _Counts.of(problem, division.row_groups, hosts)
    table = []
    for rank, mine in enumerate(by_rank):
        work = lent = heads = rows = keys = far_rows = far_keys = own_rows = own_keys = 0.0
        for share in mine:
            if not (taken := share.heads):
                continue
            touched = share.touched_heads
            kv_heads = touched[-1] // size - touched[0] // size + 1
            n, own, far, m, own_m, far_m = counts.between(share.group, rank)
            area = groups[share.group].work(*share[1:])
            work, lent, heads = work + area, lent + area * (1 - own / max(n, 1)), heads + taken
            rows, keys = rows + taken * n, keys + kv_heads * m
            own_rows, own_keys = own_rows + taken * own, own_keys + kv_heads * own_m
            far_rows, far_keys = far_rows + taken * far, far_keys + kv_heads * far_m
        near_rows, near_keys = rows - own_rows - far_rows, keys - own_keys - far_keys
        table.append(
            (work, lent / (work or 1), heads, rows, keys, near_rows, near_keys, far_rows, far_keys)
        )
    columns = list(zip(*table, strict=True))
    work, lent, heads, rows, keys = map(max, columns[:5])
    borrowed = [row[0] for row, mine in zip(table, by_rank, strict=True) if len(mine) > 1]
    slack = 1 - max(borrowed) / work if borrowed else 0.0
    busiest = tuple((row[0], row[3]) for row in (max(table), max(table, key=itemgetter(3))))

    def traffic(moved_rows: tuple[float, ...], moved_keys: tuple[float, ...]) -> Traffic:
        pairs = (moved_rows, q_width), (moved_keys, kv_width), (moved_rows, v_width)
        return Traffic(*(Flow(max(x) * width, sum(x) / len(x) * width) for x, width in pairs))

    result = max(map(count, problem.queries.held)) * problem.heads * v_width
    kept = result + max(r * (q_width + v_width) + k * kv_width for _, _, _, r, k, *_ in table)
    own_kv = max(map(count, problem.keys.held)) * problem.kv_heads * kv_width
    without_keys = result + rows * (q_width + v_width) + own_kv
    # Fetching again is not worth a little memory, where the queries are what takes the room.
    refetches = division.row_groups > 1 and kept > max(kept_limit(problem), 1.1 * without_keys)
    return Footprint(
        *(work, busiest, lent, slack, heads, max(count(group.rows) for group in groups)),
        max(sum(share.pieces for share in mine) for mine in by_rank),
        *(rows * q_width, keys * kv_width, rows * v_width),
        without_keys if refetches else kept,
        refetches,
        traffic(*columns[5:7]),
        traffic(*columns[7:9]),
    )


def kept_limit(problem: Problem) -> float:
    """Of `Footprint.kept`."""
    q_width, k_width, v_width = problem.widths
    heads = problem.heads / problem.ranks
    queries = problem.queries.total * heads * (q_width + 2 * v_width)
    keys = problem.keys.total * ceil(heads / problem.group_size) * (k_width + v_width)
    return MEMORY_LIMIT * problem.batch * (queries + keys)


def keys_read(problem: Problem, division: Division) -> int:
    """By the worker that reads most."""
    groups = row_groups(problem, division.row_groups)
    return max(count(problem.pattern.seen_by(group.rows)) for group in groups)


def key_scratch(problem: Problem, division: Division, item_bytes: int) -> float:
    """What still grows with the length in a backward in strips, in tokens of one key head."""
    widening, counted = max(1, 4 // item_bytes), footprint(problem, division)
    # A head and the sums of its gradients; then both ends of the next head's way in.
    copies = 1 + widening + 3 * (counted.heads > problem.group_size)
    own = problem.keys.total / problem.ranks * problem.kv_heads
    read = counted.kv / problem.batch / sum(problem.widths[1:])
    summed = own * (widening - 1) * (read > 2 * own)  # Owners then sum in fp32.
    return copies * keys_read(problem, division) + summed


@lru_cache(maxsize=16)
def own_keys_share(problem: Problem) -> float:
    """How much of the work on a rank's own rows needs only its own keys. The least of a few."""
    pattern, ratios = problem.pattern, []
    for rank in {0, problem.ranks // 2, problem.ranks - 1}:
        rows, keys = problem.queries.shards[rank], problem.keys.shards[rank]
        if area := pattern.area_of(rows):
            near = ((run, k) for i, run in enumerate(rows) for k in keys[max(0, i - 1) : i + 2])
            ratios.append(sum(pattern.area_between(*pair) for pair in near) / area)
    return min(ratios, default=1.0)


class _Counts:
    """How many of a row group's rows, and of the keys that they see, lie where."""

    def __init__(self, problem: Problem, groups: int, hosts: tuple[int, ...]) -> None:
        self._problem = problem
        self._groups = row_groups(problem, groups)
        self._hosts = hosts
        self._on_hosts = [_on_hosts(x, hosts) for x in (problem.queries, problem.keys)]
        self._known: dict[tuple[int, int], tuple[int, ...]] = {}

    @staticmethod
    @lru_cache(maxsize=16)
    def of(problem: Problem, groups: int, hosts: tuple[int, ...]) -> "_Counts":
        return _Counts(problem, groups, hosts)

    def between(self, group: int, rank: int) -> tuple[int, ...]:
        """Of rows and then of keys: all, those on `rank`, and those on other machines."""
        if (group, rank) not in self._known:
            problem, rows = self._problem, self._groups[group].rows
            sides = (rows, problem.queries), (problem.pattern.seen_by(rows), problem.keys)
            found: list[int] = []
            for (needed, sharding), on_hosts in zip(sides, self._on_hosts, strict=True):
                total = count(needed)
                near = count(intersect(needed, on_hosts[self._hosts[rank]])) if on_hosts else total
                found += total, count(intersect(needed, sharding.held[rank])), total - near
            self._known[group, rank] = tuple(found)
        return self._known[group, rank]


@lru_cache(maxsize=4)
def _on_hosts(sharding: Sharding, hosts: tuple[int, ...]) -> dict[int, Rows]:
    held: dict[int, list[Rows]] = {}
    for rank, host in enumerate(hosts):
        held.setdefault(host, []).append(sharding.held[rank])
    return {host: union(chain(*rows)) for host, rows in held.items()}
