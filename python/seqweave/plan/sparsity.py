"""A mask that is known only by which of its blocks are empty, perhaps for each head."""

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from seqweave.plan.pattern import Pattern
from seqweave.plan.rows import Rows


@dataclass(frozen=True, kw_only=True)
class SparsePattern(Pattern):
    """An area counts all pairs of the blocks that are not empty, as the kernel computes them."""

    block: tuple[int, int]  # its rows and keys
    digest: int  # of the blocks, by which the tables are compared
    samples: int  # that the tables add up
    by_head: np.ndarray = field(compare=False, repr=False)  # [heads or 1, row blocks]
    by_key: np.ndarray = field(compare=False, repr=False)  # [row blocks, key blocks], of all heads

    @property
    def heads_differ(self) -> bool:
        return len(self.by_head) > 1

    @cached_property
    def area(self) -> int:
        return self.area_of((range(self.rows),))

    def area_of(self, rows: Rows, head: int | None = None) -> int:
        is_mean = head is None or not self.heads_differ
        area = self._area(self._sum_lists[-1 if is_mean else head or 0], rows)
        return ceil(area / len(self.by_head) if is_mean else area)

    def areas_by_head(self, rows: Rows) -> np.ndarray:
        return np.zeros(len(self.by_head)) + self._area(self._sums[:-1].T, rows)

    def _area(self, before: Any, rows: Rows) -> Any:
        """`before` has the blocks before each row of blocks, as numbers or as arrays."""
        height, blocks = self.block[0], 0
        for run in rows:
            for sign, row in (1, run.stop), (-1, run.start):
                at = min(row // height, len(before) - 2)
                within = (before[at + 1] - before[at]) * (row - at * height)
                blocks = blocks + sign * (before[at] * height + within)
        return blocks * (self.block[1] / self.samples)

    def area_between(self, rows: range, keys: range) -> int:
        (down, heights), (across, widths) = map(_covered, (rows, keys), self.block)
        pairs = heights @ self.by_key[down, across].astype(np.float32) @ widths
        return int(pairs) // self.samples // len(self.by_head)

    def _keys_of(self, rows: range) -> list[range]:
        is_read = self.by_key[_covered(rows, self.block[0])[0]].any(0)
        edges = np.flatnonzero(np.diff(is_read, prepend=False, append=False)) * self.block[1]
        bounds = np.minimum(edges, self.keys).tolist()
        return list(map(range, bounds[::2], bounds[1::2]))

    @cached_property
    def _sums(self) -> np.ndarray:
        """For each head, and last for all of them, the blocks before each row of blocks."""
        counts = np.vstack([self.by_head, self.by_head.sum(0)])
        return np.pad(counts.cumsum(1), ((0, 0), (1, 0)))

    @cached_property
    def _sum_lists(self) -> list[list[int]]:
        return list(self._sums.tolist())


def _covered(run: range, size: int) -> tuple[slice, np.ndarray]:
    """The blocks that `run` touches, and how much of each."""
    blocks = slice(run.start // size, -(-run.stop // size))
    edges = np.arange(blocks.start, blocks.stop + 1) * size
    return blocks, np.diff(edges.clip(run.start, run.stop)).astype(np.float32)
