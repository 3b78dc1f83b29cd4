"""How a sequence is cut between ranks, and arithmetic on ranges of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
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


def clip(rows: Sequence[range], bounds: range) -> Rows:
    return tuple(piece for run in rows if (piece := overlap(run, bounds)))


def shift(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def count(rows: Rows) -> int:
    return sum(map(len, rows))


def locate(run: range, within: Rows) -> range:
    """Where `run` lies in a buffer that holds the ranges of `within` end to end."""
    start = count(clip(within, range(run.start)))
    return range(start, start + len(run))


@dataclass(frozen=True)
class Sharding:
    """The whole sequence is `lead` rows, every rank's shard in rank order, then `trail` rows."""

    sizes: tuple[int, ...]
    lead: int = 0
    trail: int = 0

    @cached_property
    def total(self) -> int:
        return self.lead + sum(self.sizes) + self.trail

    @cached_property
    def shards(self) -> list[range]:
        return consecutive(self.sizes, self.lead)

    def held(self, rank: int) -> Rows:
        """The rows of `rank`'s own tensors, the replicated ones included."""
        runs = range(self.lead), self.shards[rank], range(self.total - self.trail, self.total)
        return tuple(run for run in runs if run)

    def parts(self, rank: int, parts: int) -> list[Rows]:
        """All rows in `parts` sets: `rank`'s shard, then the rest, evenly.

        The rest starts after that shard and wraps round, so that in each part every rank reads
        from different peers and no link carries more than another.
        """
        whole = range(self.total)
        if parts == 1:
            return [clip([whole], whole)]
        own = self.shards[rank]
        runs = consecutive(shard_sizes(self.total - len(own), parts - 1), own.stop)
        return [clip([own], whole), *(clip([shift(run, -self.total), run], whole) for run in runs)]
