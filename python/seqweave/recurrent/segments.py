"""Cuts a batch wherever the rank changes, and finds where states pass between the pieces."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.orders import Order, held_rows

Documents = tuple[tuple[int, ...], ...]  # the boundaries for all samples, or for each


class Segment(NamedTuple):
    """Neighbouring tokens on one rank."""

    owner: int
    row: int  # of Documents
    lengths: tuple[int, ...]  # of its part of each document
    resumes: bool  # from the state of the segment before it
    continues: bool  # in the segment after it

    @property
    def length(self) -> int:
        return sum(self.lengths)


class Link(NamedTuple):
    """A state's way from the end of one segment to the start of the next."""

    source: int
    target: int
    depth: int  # how many of the links before it bear on that state


@lru_cache(maxsize=16)
def cut(
    sizes: tuple[int, ...], order: Order | str | None, documents: Documents | None, packs: bool
) -> tuple[Segment, ...]:
    """Row by row, in the sequence's order. None is empty. `packs` lets documents share one."""
    total, ranks = sum(sizes), len(sizes)
    held = held_rows(order or Order(sizes, tuple(range(ranks))), total, ranks)
    owners = {run.start: rank for rank, runs in enumerate(held) for run in runs if run}
    segments, owner = [], 0
    for row, boundaries in enumerate(documents or [(0, total)]):
        edges, lengths = set(boundaries), []
        for start, stop in pairwise(sorted(edges | set(owners))):
            owner = owners.get(start, owner)
            lengths.append(stop - start)
            if stop in owners or stop == total or not packs:
                resumes = stop - sum(lengths) not in edges
                segments.append(Segment(owner, row, tuple(lengths), resumes, stop not in edges))
                lengths = []
    return tuple(segments)


def links_of(segments: tuple[Segment, ...], reach: int | None) -> dict[int, Link]:
    """By the segment that each leaves. No state outlasts a document, or `reach` tokens."""
    links: dict[int, Link] = {}
    for index, (segment, following) in enumerate(pairwise(segments)):
        if segment.continues:
            passes = segment.resumes and len(segment.lengths) == 1
            passes = passes and (reach is None or segment.length < reach)
            depth = links[index - 1].depth + 1 if passes else 0
            links[index] = Link(segment.owner, following.owner, depth)
    return links
