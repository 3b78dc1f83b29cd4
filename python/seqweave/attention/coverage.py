"""How a plan's tiles cover each slab, which says what must be zeroed, summed or kept in fp32."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from seqweave.plan.messages import Message
from seqweave.plan.rows import count
from seqweave.plan.steps import Attend, RankPlan
from seqweave.plan.tiles import Region


class Coverage(NamedTuple):
    terms: int = 0  # the most tiles that meet in one element
    first: frozenset[int] = frozenset()  # the ids of the regions that meet no earlier one
    is_filled: bool = False  # by those


UNCOVERED = Coverage()


@lru_cache(maxsize=48)
def coverages(plan: RankPlan, role: Literal["q", "kv", "out"]) -> dict[Message, Coverage]:
    """Outputs are written in forward's order, and the gradients of the others in backward's."""
    tiles = [tile for step in plan.steps if isinstance(step, Attend) for tile in step.tiles]
    by_message: dict[Message, list[Region]] = defaultdict(list)
    for tile in tiles if role == "out" else reversed(tiles):
        region = getattr(tile, role)
        by_message[region.message].append(region)
    found = {}
    for message, regions in by_message.items():
        slab = message.slabs[plan.rank]
        heads = slab.kv_heads if role == "kv" else slab.q_heads
        found[message] = _coverage(regions, count(slab.rows), len(heads))
    return found


def _coverage(regions: Sequence[Region], rows: int, heads: int) -> Coverage:
    if all(region.is_whole for region in regions):
        return Coverage(len(regions), frozenset({id(regions[0])}), True)
    row_cell = _cells([region.rows for region in regions], rows)
    head_cell = _cells([region.heads for region in regions], heads)
    terms = np.zeros((row_cell[rows], head_cell[heads]), dtype=np.int32)
    first, unfilled = set(), terms.size
    for region in regions:
        cells = terms[
            row_cell[region.rows.start] : row_cell[region.rows.stop],
            head_cell[region.heads.start] : head_cell[region.heads.stop],
        ]
        if not cells.any():
            first.add(id(region))
            unfilled -= cells.size
        cells += 1
    return Coverage(int(terms.max()), frozenset(first), not unfilled)


def _cells(spans: list[slice], length: int) -> dict[int, int]:
    """Numbers the edges, so that the count does not grow with the tokens."""
    edges = {0, length, *(edge for span in spans for edge in (span.start, span.stop))}
    return {edge: number for number, edge in enumerate(sorted(edges))}
