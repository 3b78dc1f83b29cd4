"""Cuts a batch wherever the rank or the document changes."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.orders import Order, held_rows

Documents = tuple[tuple[int, ...], ...]  # the boundaries for all samples, or for each


class Segment(NamedTuple):
    """Neighbouring tokens of one document on one rank."""

    owner: int
    row: int  # of Documents
    length: int
    resumes: bool  # from the state of the segment before it
    continues: bool  # in the segment after it


@lru_cache(maxsize=16)
def cut(
    sizes: tuple[int, ...], order: Order | str | None, documents: Documents | None
) -> tuple[Segment, ...]:
    """Row by row, in the sequence's order. None is empty."""
    total, ranks = sum(sizes), len(sizes)
    held = held_rows(order or Order(sizes, tuple(range(ranks))), total, ranks)
    owners = {run.start: rank for rank, runs in enumerate(held) for run in runs if run}
    segments, owner = [], 0
    for row, boundaries in enumerate(documents or [(0, total)]):
        edges = set(boundaries)
        for start, stop in pairwise(sorted(edges | set(owners))):
            owner = owners.get(start, owner)
            segments.append(
                Segment(owner, row, stop - start, start not in edges, stop not in edges)
            )
    return tuple(segments)
