"""Which rank computes what.

The ranks form row groups, and each group takes its own rows of every head. Laid in a line, those
heads are cut into a share for each of the group's ranks. A rank with more work than the mean then
lends the end of its share to those with less.
"""

import heapq
from bisect import bisect_right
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
    area: int  # of the mean head
    before: tuple[float, ...] = ()  # where heads differ, the area before each, and of all

    def work(self, start: float, stop: float) -> float:
        """The area between two places in the line of heads."""
        if not self.before:
            return (stop - start) * self.area
        return self._up_to(stop) - self._up_to(start)

    def start_of(self, work: float, stop: float) -> float:
        """The place that has `work` between it and `stop`."""
        if not self.before:
            return stop - work / self.area
        rest = max(0.0, self._up_to(stop) - work)
        head = min(bisect_right(self.before, rest), len(self.before) - 1) - 1
        return min(stop, head + (rest - self.before[head]) / (self.work(head, head + 1) or 1))

    def _up_to(self, place: float) -> float:
        head = min(floor(place), len(self.before) - 2)
        return self.before[head] + (place - head) * (self.before[head + 1] - self.before[head])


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
    queries, pattern, size = problem.queries, problem.pattern, problem.ranks // count
    spans = consecutive(shard_sizes(queries.lead + queries.trail, count))
    groups = []
    for index, span in enumerate(spans):
        shards = queries.shards[index * size : (index + 1) * size]
        rows = union(chain(*shards, take(queries.replicated, span) if span else ()))
        areas = pattern.areas_by_head(rows).tolist() if pattern.heads_differ else ()
        before = tuple(accumulate(areas, initial=0.0)) if areas else ()
        groups.append(RowGroup(rows, pattern.area_of(rows), before))
    return groups


def shares(problem: Problem, division: Division) -> list[list[Share]]:
    """By rank: its share of its own group, then those that it borrows."""
    groups = row_groups(problem, division.row_groups)
    size, heads = problem.ranks // len(groups), problem.heads
    whole = list(accumulate(shard_sizes(heads, size), initial=0))
    even = [member * heads / size for member in range(size + 1)]

    def edges(group: RowGroup) -> Sequence[float]:
        if not (group.before and group.area):
            return even if division.share_heads and group.area else whole
        works = (group.before[-1] * (size - member) / size for member in range(1, size))
        cuts = [0, *(group.start_of(work, heads) for work in works), heads]
        return cuts if division.share_heads else list(map(round, cuts))

    by_rank = [
        [Share(index, start, stop)]
        for index, group in enumerate(groups)
        for start, stop in pairwise(edges(group))
    ]
    if division.balance:
        _lend(by_rank, groups, division)
    return by_rank


def _lend(by_rank: list[list[Share]], groups: Sequence[RowGroup], division: Division) -> None:
    """The most loaded ranks first, each to the rank with the most room."""
    loads = [groups[own.group].work(*own[1:]) for (own,) in by_rank]
    mean = sum(loads) / len(loads)
    level, smallest = mean + (1 - division.balance) * (max(loads) - mean), SMALLEST_LOAN * mean
    takers = [(load, rank) for rank, load in enumerate(loads) if load < mean]
    heapq.heapify(takers)
    for giver in sorted(range(len(loads)), key=lambda rank: -loads[rank]):
        while takers and loads[giver] > level + smallest:
            (load, taker), own = takers[0], by_rank[giver][0]
            group = groups[own.group]
            cut = group.start_of(min(loads[giver] - level, level - load), own.stop)
            if not division.share_heads or abs(group.work(cut, round(cut))) < smallest / 2:
                cut = max(own.start, min(own.stop, round(cut)))
            lent = group.work(cut, own.stop)
            if lent < smallest or load + lent >= loads[giver]:
                break
            by_rank[giver][0] = own._replace(stop=cut)
            by_rank[taker].append(own._replace(start=cut))
            loads[giver] -= lent
            heapq.heappop(takers)
            if len(by_rank[taker]) <= MOST_LOANS:
                heapq.heappush(takers, (load + lent, taker))
