"""The bytes that a case needs, counted from its mask and not from any plan."""

import math
from fractions import Fraction

import torch

from benchmarks.cases import Case
from seqweave.plan.rows import count, intersect, union


def ulysses_bytes(case: Case, ranks: int, *, narrowed: bool = True) -> int:
    """That all ranks send in one pass, when each has an even share of the heads."""
    return _grid_bytes(case, ranks, 1, narrowed)


def least_bytes(case: Case, ranks: int) -> int:
    """The least of the divisions by heads, by rows, and by every grid of both.

    Nothing is added for evening out the work, so where rows differ in cost this errs low.
    """
    return min(_grid_bytes(case, ranks, n, True) for n in range(1, ranks + 1) if ranks % n == 0)


def _grid_bytes(case: Case, ranks: int, row_groups: int, narrowed: bool) -> int:
    """Each group of neighbours computes its own rows, and divides the heads evenly.

    Queries and outputs travel at most once, and a rank that shares a head takes its own rows
    first. A key goes once to each rank that reads it.
    """
    held, pattern, members = case.sharding(ranks).shards, case.pattern, ranks // row_groups
    away = Fraction(0)  # rows of one head, for each of q and the output, or k and v
    for rank, own in enumerate(held):
        place = rank % members
        rows = union(run for shard in held[rank - place :][:members] for run in shard)
        start, stop = Fraction(place, members), Fraction(place + 1, members)
        for head in range(case.heads):
            part = min(stop * case.heads, head + 1) - max(start * case.heads, head)
            away += max(part * count(rows) - count(own), 0)
        keys = pattern.seen_by(rows)
        kv_heads = math.ceil(stop * case.kv_heads) - math.floor(start * case.kv_heads)
        away += kv_heads * (count(keys) - count(intersect(keys, own)))
    text = case.text_tokens * case.heads * (ranks - 1)  # Every rank gets the text's output.
    dtype: torch.dtype = getattr(torch, (narrowed and case.wire_dtype) or case.dtype)
    return (round(2 * away) + text) * case.batch * case.head_dim * dtype.itemsize
