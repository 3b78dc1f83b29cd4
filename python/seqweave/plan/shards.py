"""How a sequence is cut between ranks."""

from dataclasses import dataclass
from functools import cached_property

from seqweave.plan.orders import OrderChoice, held_rows
from seqweave.plan.rows import (
    Rows,
    consecutive,
    count,
    intersect,
    shard_sizes,
    shift,
    subtract,
    take,
    union,
)


@dataclass(frozen=True)
class Sharding:
    """The whole sequence is `lead` rows, the ranks' shards in `order`, then `trail` rows."""

    sizes: tuple[int, ...]
    lead: int = 0
    trail: int = 0
    order: OrderChoice = None

    @cached_property
    def total(self) -> int:
        return self.lead + sum(self.sizes) + self.trail

    @cached_property
    def replicated(self) -> Rows:
        return union([range(self.lead), range(self.total - self.trail, self.total)])

    @cached_property
    def shards(self) -> list[Rows]:
        if self.order is None:
            return [(run,) if run else () for run in consecutive(self.sizes, self.lead)]
        by_rank = held_rows(self.order, sum(self.sizes), len(self.sizes))
        return [tuple(shift(run, self.lead) for run in rows) for rows in by_rank]

    @cached_property
    def held(self) -> list[Rows]:
        """The rows of each rank's own tensors, the replicated ones included."""
        if not self.replicated:
            return self.shards
        return [union(shard + self.replicated) for shard in self.shards]

    def parts(self, rows: Rows, rank: int, parts: int) -> list[Rows]:
        """`rows` in `parts` sets: those in `rank`'s shard, then the rest, evenly.

        The rest starts after that shard and wraps round, so that in each part every rank reads
        from different peers and no link carries more than another.
        """
        if parts == 1:
            return [rows]
        shard = self.shards[rank]
        rest, turn = subtract(rows, shard), shard[0].stop if shard else 0
        later = intersect(rest, (range(turn, self.total),))
        rest = later + subtract(rest, later)
        spans = consecutive(shard_sizes(count(rest), parts - 1))
        return [intersect(rows, shard), *(take(rest, span) for span in spans)]
