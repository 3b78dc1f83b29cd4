"""Rectangles of rows and keys between two diagonals, and how to cut them for a kernel."""

from itertools import pairwise
from typing import NamedTuple

from seqweave.plan.rows import NOTHING, overlap


class Native(NamedTuple):
    """What the kernel does in one call, so that the plan need not cut it up."""

    windows: bool = False
    documents: bool = False
    merges: bool = True  # a row's keys may be spread over several calls
    most_rows: int | None = None
    bands: bool = False  # packs pieces with rows and keys of their own, and windows on both sides
    joins: bool = False  # may take runs that lie apart in the sequence as one: no mask places them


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
        if not rows or not keys or (low is not None and high is not None and low > high):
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
    def diagonal(self) -> int:
        """The one through the last row and the last key."""
        return self.keys.stop - self.rows.stop

    @property
    def sides(self) -> tuple[int | None, int | None]:
        """How far the bounds lie to the left and to the right of `diagonal`."""
        return (
            None if self.low is None else self.diagonal - self.low,
            None if self.high is None else self.high - self.diagonal,
        )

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
