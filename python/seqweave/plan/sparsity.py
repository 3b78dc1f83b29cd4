"""A mask that is known only by which of its blocks are empty, perhaps for each head."""

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil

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
        areas = self.areas_by_head(rows)
        return ceil(areas[head] if head is not None and self.heads_differ else areas.mean())

    def areas_by_head(self, rows: Rows) -> np.ndarray:
        none = np.zeros(len(self.by_head))
        blocks = sum((self._up_to(run.stop) - self._up_to(run.start) for run in rows), none)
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

    def _up_to(self, row: int) -> np.ndarray:
        """By head, the blocks that each earlier row reads, added up."""
        height = self.block[0]
        block = min(row // height, len(self._before) - 1)
        return self._before[block] * height + self.by_head[:, block] * (row - block * height)

    @cached_property
    def _before(self) -> np.ndarray:
        return (self.by_head.cumsum(1) - self.by_head).T


def _covered(run: range, size: int) -> tuple[slice, np.ndarray]:
    """The blocks that `run` touches, and how much of each."""
    blocks = slice(run.start // size, -(-run.stop // size))
    edges = np.arange(blocks.start, blocks.stop + 1) * size
    return blocks, np.diff(edges.clip(run.start, run.stop)).astype(np.float32)
