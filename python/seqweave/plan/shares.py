"""Which rank computes what.

The ranks form row groups, and each group takes its own rows of every head. Laid in a line, those
heads are cut into a share for each of the group's ranks. A rank with more work than the mean then
lends the end of its share to those with less.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from math import ceil, floor
from typing import NamedTuple

from seqweave.plan.problem import Division, Problem
from seqweave.plan.rows import Rows, consecutive, shard_sizes, take, union

# Of the mean load. A smaller loan, or part of a head, costs more in calls than it saves.
SMALLEST_LOAN = 0.025
MOST_LOANS = 3  # that one rank takes, since each adds a message for all


class RowGroup(NamedTuple):
    rows: Rows
    area: int  # of one head


class Share(NamedTuple):
    """The rows of a group, from head `start` to head `stop`. A fraction is one of a head's work."""

    group: int
    start: float
    stop: float

    @property
    def heads(self) -> float:
        return self.stop - self.start

    @property
    def touched_heads(self) -> range:
        return range(floor(self.start), ceil(self.stop) if self.heads else 0)

    @property
    def pieces(self) -> int:
        """The fewest chunks: one of whole heads, and one for each head that it has part of."""
        whole = max(0, floor(self.stop) - ceil(self.start))
        return bool(whole) + len(self.touched_heads) - whole


@lru_cache(maxsize=64)
def row_groups(problem: Problem, count: int) -> list[RowGroup]:
    """The rows that every rank holds are dealt evenly among the groups."""
    queries, size = problem.queries, problem.ranks // count
    spans = consecutive(shard_sizes(queries.lead + queries.trail, count))
    groups = []
    for index, span in enumerate(spans):
        shards = queries.shards[index * size : (index + 1) * size]
        rows = union(chain(*shards, take(queries.replicated, span) if span else ()))
        groups.append(RowGroup(rows, problem.pattern.area_of(rows)))
    return groups


def shares(problem: Problem, division: Division) -> list[list[Share]]:
    """By rank: its share of its own group, then those that it borrows."""
    groups = row_groups(problem, division.row_groups)
    size, heads = problem.ranks // len(groups), problem.heads
    whole = list(accumulate(shard_sizes(heads, size), initial=0))
    even = [member * heads / size for member in range(size + 1)]
    by_rank = [
        [Share(index, start, stop)]
        for index, group in enumerate(groups)
        for start, stop in pairwise(even if division.share_heads and group.area else whole)
    ]
    if division.balance:
        _lend(by_rank, groups, division)
    return by_rank


def _lend(by_rank: list[list[Share]], groups: Sequence[RowGroup], division: Division) -> None:
    """The most loaded ranks first, each to the rank with the most room."""
    loads = [own.heads * groups[own.group].area for (own,) in by_rank]
    mean = sum(loads) / len(loads)
    level, smallest = mean + (1 - division.balance) * (max(loads) - mean), SMALLEST_LOAN * mean
    takers = [(load, rank) for rank, load in enumerate(loads) if load < mean]
    heapq.heapify(takers)
    for giver in sorted(range(len(loads)), key=lambda rank: -loads[rank]):
        while takers and loads[giver] > level + smallest:
            (load, taker), own = takers[0], by_rank[giver][0]
            area = groups[own.group].area
            cut = own.stop - min(loads[giver] - level, level - load) / area
            if not division.share_heads or abs(cut - round(cut)) * area < smallest / 2:
                cut = max(own.start, round(cut))
            lent = (own.stop - cut) * area
            if lent < smallest or load + lent >= loads[giver]:
                break
            by_rank[giver][0] = own._replace(stop=cut)
            by_rank[taker].append(own._replace(start=cut))
            loads[giver] -= lent
            heapq.heappop(takers)
            if len(by_rank[taker]) <= MOST_LOANS:
                heapq.heappush(takers, (load + lent, taker))
