"""Which keys each query row sees, and how to cover that with rectangles a kernel can run."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from seqweave.plan.shards import NOTHING, overlap


class Native(NamedTuple):
    """What the kernel does in one call, so that the plan need not cut it up."""

    windows: bool = False
    documents: bool = False
    merges: bool = True  # a row's keys may be spread over several calls
    most_rows: int | None = None


class Band(NamedTuple):
    """A rectangle in which row i sees key j when low <= j - i <= high. None is no bound."""

    rows: range
    keys: range
    low: int | None = None
    high: int | None = None

    def crop(self, rows: range, keys: range) -> "Band":
        """The part inside `rows` x `keys`, without blind rows, unseen keys or idle bounds."""
        rows, keys = overlap(rows, self.rows), overlap(keys, self.keys)
        low, high = self.low, self.high
        if high is not None:
            rows = overlap(rows, range(keys.start - high, rows.stop))
            keys = overlap(keys, range(keys.start, rows.stop + high))
        if low is not None:
            rows = overlap(rows, range(rows.start, keys.stop - low))
            keys = overlap(keys, range(rows.start + low, keys.stop))
        if not rows or not keys:
            return Band(NOTHING, NOTHING)
        if low is not None and rows[-1] + low <= keys[0]:
            low = None
        if high is not None and rows[0] + high >= keys[-1]:
            high = None
        return Band(rows, keys, low, high)

    def cut_rows(self, cuts: list[int]) -> list["Band"]:
        edges = sorted({self.rows.start, *cuts, self.rows.stop})
        bands = (self.crop(range(a, b), self.keys) for a, b in pairwise(edges))
        return [band for band in bands if band.rows]

    @property
    def is_causal_square(self) -> bool:
        diagonal = self.keys.start - self.rows.start
        return self.low is None and self.high == diagonal and len(self.rows) == len(self.keys)

    @property
    def area(self) -> int:
        """The number of (row, key) pairs that attend."""
        pairs = len(self.rows) * len(self.keys) if self.high is None else self._up_to(self.high)
        return pairs if self.low is None else pairs - self._up_to(self.low - 1)

    def _up_to(self, diagonal: int) -> int:
        def triangle(side: int) -> int:
            return side * (side + 1) // 2 if side > 0 else 0

        def before(key: int) -> int:
            reach = diagonal - key
            return triangle(self.rows.stop + reach) - triangle(self.rows.start + reach)

        return before(self.keys.start) - before(self.keys.stop)


def split_for_kernel(band: Band, native: Native) -> list[Band]:
    """Cut a cropped band into kernel calls.

    With native windows, each piece's bounds meet the rectangle's corners, which is the only form
    that FlashAttention gets right at every aspect ratio. Without, a piece is a full rectangle, a
    causal square, or a strip of rows thin enough for an explicit mask.
    """
    if native.most_rows and len(band.rows) > native.most_rows:
        strips = band.cut_rows(list(band.rows[:: native.most_rows]))
        return [piece for strip in strips for piece in split_for_kernel(strip, native)]
    needs_merge = band.high is not None and band.rows.start + band.high != band.keys.start
    if not native.windows and (band.low is not None or (needs_merge and not native.merges)):
        width = len(band.keys) if band.high is None or band.low is None else band.high - band.low
        step = strip_rows(width)
        return band.cut_rows(list(range(band.rows.start, band.rows.stop, step)))
    cuts = []
    if band.low is not None:
        cuts.append(band.keys.start - band.low)
    if band.high is not None:
        cuts.append(band.keys.stop - band.high)
    pieces = band.cut_rows(cuts)
    if native.windows:
        return pieces
    return [part for piece in pieces for part in _rectangle_and_square(piece)]


def strip_rows(window: int) -> int:
    return 256 if window < 4096 else 1024


def _rectangle_and_square(band: Band) -> list[Band]:
    # SDPA aligns is_causal to the top left, so the keys before the diagonal need a call apart.
    if band.high is None or band.is_causal_square:
        return [band]
    corner = band.rows.start + band.high
    return [
        band.crop(band.rows, range(band.keys.start, corner)),
        band.crop(band.rows, range(corner, band.keys.stop)),
    ]


@dataclass(frozen=True)
class Pattern:
    """Row i sees key j when low <= j - i <= high and both are in the same document."""

    rows: int
    keys: int
    low: int | None = None
    high: int | None = None
    documents: tuple[int, ...] | None = None  # boundaries, from 0 to `rows`

    @cached_property
    def _bands(self) -> list[Band]:
        if self.documents is None:
            return [Band(range(self.rows), range(self.keys), self.low, self.high)]
        spans = (range(a, b) for a, b in pairwise(self.documents) if a < b)
        return [Band(span, span, self.low, self.high) for span in spans]

    @cached_property
    def _area_before(self) -> list[int]:
        return list(accumulate((band.area for band in self._bands), initial=0))

    def _band_index(self, row: int) -> int:
        return max(0, bisect_right(self._bands, row, key=lambda band: band.rows.start) - 1)

    def bands(self, rows: range, keys: range) -> Iterator[Band]:
        """The cropped bands, one a document, that cover what `rows` see of `keys`."""
        for band in self._bands[self._band_index(rows.start) : self._band_index(rows.stop - 1) + 1]:
            if (cropped := band.crop(rows, keys)).rows:
                yield cropped

    def whole_documents(self, within: range) -> tuple[int, ...]:
        """The boundaries of the documents that lie wholly `within` some rows."""
        edges = self.documents or ()
        inside = edges[bisect_left(edges, within.start) : bisect_right(edges, within.stop)]
        return tuple(dict.fromkeys(inside))

    def seen_by(self, rows: range) -> range:
        """The smallest range that holds every key that `rows` see."""
        bands = list(self.bands(rows, range(self.keys)))
        return range(bands[0].keys.start, bands[-1].keys.stop) if bands else NOTHING

    def area(self, rows: int) -> int:
        """The attending pairs of the first `rows` rows."""
        if not rows:
            return 0
        index = self._band_index(rows)
        band = self._bands[index]
        return self._area_before[index] + band.crop(range(rows), band.keys).area
