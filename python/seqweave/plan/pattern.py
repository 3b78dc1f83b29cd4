"""Which keys each query row sees."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seqweave.plan.bands import Band
from seqweave.plan.blocks import MaskBlock, Stripe, stripes
from seqweave.plan.rows import NOTHING, Rows, overlap, union


def document_edges(cu_seqlens: Any) -> tuple[int, ...]:
    edges = np.asarray(cu_seqlens)
    if edges.ndim != 1 or (edges.size and edges.dtype.kind not in "iu"):
        raise ValueError(f"cu_seqlens must be a sequence of integers, got {cu_seqlens!r}")
    if not edges.size or edges[0] or (edges[1:] < edges[:-1]).any():
        raise ValueError(f"cu_seqlens must start at 0 and never fall, got {edges.tolist()}")
    return tuple(edges.tolist())


@dataclass(frozen=True)
class Pattern:
    """Row i sees key j when low <= j - i <= high, both are in one document, and in some block.

    The rows fall into stripes, in each of which they see a few bands. With no blocks, a stripe is
    a document. Nothing here visits the documents one by one, since a batch may hold very many.
    """

    rows: int
    keys: int
    low: int | None = None
    high: int | None = None
    documents: tuple[int, ...] | None = None  # boundaries, from 0 to `rows`
    blocks: tuple[MaskBlock, ...] | None = None

    @property
    def stripe_count(self) -> int:
        return len(self._edges) - 1

    @property
    def heads_differ(self) -> bool:
        return False

    @property
    def has_window(self) -> bool:
        return self.low is not None or bool(self.high)

    @property
    def is_causal(self) -> bool:
        """And no more than that."""
        return (self.low, self.high, self.documents, self.blocks) == (None, 0, None, None)

    @cached_property
    def has_gaps(self) -> bool:
        """Whether some row sees keys that do not lie side by side."""
        return self.blocks is not None and any(len(bands) > 1 for _, bands in self._stripes)

    def bands(self, rows: range, keys: range) -> Iterator[Band]:
        """The cropped bands that cover what `rows` see of `keys`."""
        if self.blocks is None and self.documents is not None:
            rows = overlap(rows, self._documents_around(keys))
        if not rows:
            return
        for index in range(self._stripe_of(rows.start), self._stripe_of(rows.stop - 1) + 1):
            for band in self._bands(index):
                if (cropped := band.crop(rows, keys)).rows:
                    yield cropped

    def whole_documents(self, within: range) -> Sequence[int]:
        """The boundaries of the documents that lie wholly `within` some rows."""
        if self.documents is None or self.blocks is not None:
            return ()
        edges = self._edges
        return edges[bisect_left(edges, within.start) : bisect_right(edges, within.stop)]

    def seen_by(self, rows: Rows) -> Rows:
        """The keys that some of `rows` see."""
        if rows not in self._seen:
            self._seen[rows] = union(keys for run in rows for keys in self._keys_of(run))
        return self._seen[rows]

    def area_of(self, rows: Rows, head: int | None = None) -> int:
        """The attending pairs in `rows`, of one head or else of the mean one."""
        return sum(self._area_up_to(run.stop) - self._area_up_to(run.start) for run in rows)

    def areas_by_head(self, rows: Rows) -> np.ndarray:
        """With one entry, unless `heads_differ`."""
        return np.array([self.area_of(rows)])

    def area_between(self, rows: range, keys: range) -> int:
        inner, ends = self._inner_and_ends(rows, keys)
        bands = (band for run in ends for band in self.bands(run, keys))
        return self.area_of((inner,)) + sum(band.area for band in bands)

    @cached_property
    def area(self) -> int:
        return self._areas_before[-1]

    def _keys_of(self, rows: range) -> list[range]:
        # Every token of a whole document sees itself.
        inner, ends = self._inner_and_ends(rows, range(self.keys))
        return [inner, *(band.keys for run in ends for band in self.bands(run, range(self.keys)))]

    def _inner_and_ends(self, rows: range, keys: range) -> tuple[range, list[range]]:
        """The rows of the documents that lie wholly in both, and the other rows."""
        common, edges = overlap(rows, keys), self._edges
        if self.documents is None or self.blocks is not None or not common:
            return NOTHING, [rows]
        start = edges[bisect_left(edges, common.start)]
        stop = edges[bisect_right(edges, common.stop) - 1]
        if start >= stop:
            return NOTHING, [rows]
        return range(start, stop), [range(rows.start, start), range(stop, rows.stop)]

    def _area_up_to(self, row: int) -> int:
        if row not in self._areas_up_to:
            index = self._stripe_of(row - 1)
            crops = (band.crop(range(row), band.keys) for band in self._bands(index))
            self._areas_up_to[row] = self._areas_before[index] + sum(band.area for band in crops)
        return self._areas_up_to[row]

    def _stripe_of(self, row: int) -> int:
        return bisect_right(self._edges, row) - 1

    def _documents_around(self, tokens: range) -> range:
        if not tokens:
            return NOTHING
        edges = self.documents or ()
        start = edges[bisect_right(edges, tokens.start) - 1]
        return range(start, edges[bisect_left(edges, tokens.stop)])

    def _bands(self, index: int) -> list[Band]:
        if self.blocks is not None:
            return self._stripes[index][1]
        rows = range(self._edges[index], self._edges[index + 1])
        return [Band(rows, rows if self.documents else range(self.keys), self.low, self.high)]

    @cached_property
    def _edges(self) -> list[int]:
        if self.blocks is not None:
            return [0, *(rows.stop for rows, _ in self._stripes)]
        return list(dict.fromkeys(self.documents or (0, self.rows)))

    @cached_property
    def _stripes(self) -> list[Stripe]:
        def limited(band: Band) -> Band:
            highs = [high for high in (band.high, self.high) if high is not None]
            keys = self._documents_around(band.rows) if self.documents else band.keys
            return Band(band.rows, band.keys, self.low, min(highs, default=None)).crop(
                band.rows, keys
            )

        return [
            (rows, [band for band in map(limited, bands) if band.rows])
            for rows, bands in stripes(self.blocks or (), self.rows, self.documents or ())
        ]

    @cached_property
    def _areas_before(self) -> list[int]:
        """Of each stripe."""
        if self.blocks is None and self.documents is not None:
            lengths = [b - a for a, b in pairwise(self._edges)]
            areas = {n: Band(range(n), range(n), self.low, self.high).area for n in set(lengths)}
            return [0, *accumulate(map(areas.__getitem__, lengths))]
        by_stripe = map(self._bands, range(self.stripe_count))
        crops = ((band.crop(band.rows, band.keys) for band in bands) for bands in by_stripe)
        return [0, *accumulate(sum(band.area for band in bands) for bands in crops)]

    @cached_property
    def _areas_up_to(self) -> dict[int, int]:
        return {0: 0}

    @cached_property
    def _seen(self) -> dict[Rows, Rows]:
        return {}
