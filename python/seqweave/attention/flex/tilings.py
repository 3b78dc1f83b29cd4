"""One kernel call's blocks, in the call's own rows and keys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqweave.attention.flex.formulas import Constant, Formula, at
from seqweave.attention.flex.tables import FULL, PARTIAL, Table
from seqweave.attention.kernels.base import Documents, KernelOptions
from seqweave.attention.kernels.uploads import uploaded
from seqweave.plan.rows import Rows

BAND_BLOCK = 128
_MOST_TILINGS = 256  # of one mask, and of all bands
_MOST_ENTRIES = 2**23  # blocks and rows of all bands. Each takes about 16 bytes.

Mod = Callable[..., Tensor]


class Places(NamedTuple):
    """Where a call's rows or keys lie. A shard's edge may cut a block, whose rest is then a gap."""

    positions: Tensor  # in the whole sequence, of each slot
    slots: Tensor | None = None  # of each token, if there are gaps

    def spread(self, x: Tensor, dim: int = 1, gap: float = 0) -> Tensor:
        if self.slots is None:
            return x
        shape = *x.shape[:dim], len(self.positions), *x.shape[dim + 1 :]
        return x.new_full(shape, gap).index_copy_(dim, self.slots, x)

    def closed(self, x: Tensor, dim: int = 1) -> Tensor:
        return x if self.slots is None else x.index_select(dim, self.slots)


@dataclass(frozen=True, eq=False)
class Tiling:
    kinds: Tensor  # [B or 1, h or 1, row blocks, key blocks]
    block: tuple[int, int]
    heads: Tensor | None  # None where no formula reads them
    rows: Places
    keys: Places
    bounds: tuple[Tensor, Tensor] | None = None  # of a band: each row's first key, and its end
    gaps: tuple[Tensor, Tensor] | None = None  # which keys are there, and which blocks were full
    operands: tuple[Tensor, ...] = ()  # that the caller's formulas read
    derived: dict[str, Any] = field(default_factory=dict)

    def mask_mod(self, formula: Formula | None) -> Mod:
        """For the partial blocks."""
        heads, rows, keys = self.heads, self.rows.positions, self.keys.positions
        bounds, gaps, (height, width) = self.bounds, self.gaps, self.block

        def sees(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            if bounds is not None:
                return (at(bounds[0], row) <= key) & (key < at(bounds[1], row))
            assert formula is not None and heads is not None
            is_seen = formula(b, at(heads, h), at(rows, row), at(keys, key))
            if gaps is None:
                return is_seen
            sample, head = b * (gaps[1].shape[0] > 1), h * (gaps[1].shape[1] > 1)
            was_full = at(gaps[1], sample, head, row // height, key // width)
            return at(gaps[0], key) & (is_seen | was_full)

        return sees

    def score_mod(self, formula: Formula | None, softcap: float | None) -> Mod | None:
        heads, rows, keys = self.heads, self.rows.positions, self.keys.positions
        cap = None if softcap is None else Constant(repr(softcap))

        def changed(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            if cap is not None:
                score = float(cap.text) * torch.tanh(score / float(cap.text))
            if formula is None:
                return score
            assert heads is not None
            return formula(score, b, at(heads, h), at(rows, row), at(keys, key))

        return None if formula is None and softcap is None else changed


_bands: dict[object, Tiling] = {}


def of_table(table: Table, options: KernelOptions) -> Tiling:
    key = options.heads, options.rows, options.keys, _stream(table.kinds.device)
    if key not in table.tilings:
        if len(table.tilings) >= _MOST_TILINGS:
            table.tilings.clear()
        with torch.inference_mode(False):
            table.tilings[key] = _cut(table, *key[:3])
    tiling: Tiling = table.tilings[key]
    return tiling


def _cut(table: Table, heads: range, row_runs: Rows, key_runs: Rows) -> Tiling:
    kinds, pattern, device = table.kinds, table.pattern, table.kinds.device
    down, rows = _aligned(row_runs, pattern.block[0], device)
    across, keys = _aligned(key_runs, pattern.block[1], device)
    if kinds.shape[1] > 1:
        kinds = kinds[:, heads.start : heads.stop]
    kinds, gaps = kinds.index_select(2, down).index_select(3, across), None
    if keys.slots is not None:
        width = pattern.block[1]
        is_there = kinds.new_zeros(len(across) * width, dtype=torch.bool)
        is_there.index_fill_(0, keys.slots, True)[len(keys.positions) :] = True
        gaps = is_there, kinds == FULL
        kinds = torch.where(is_there.view(-1, width).all(1), kinds, kinds.clamp(max=PARTIAL))
    return Tiling(kinds, pattern.block, _numbers((heads,), device), rows, keys, gaps=gaps)


def _aligned(runs: Rows, size: int, device: torch.device) -> tuple[Tensor, Places]:
    """The blocks that `runs` touch, laid end to end."""
    tokens = _listed(runs)
    blocks, place = np.unique(tokens // size, return_inverse=True)
    slots = place * size + tokens % size
    positions = (blocks[:, None] * size + np.arange(size)).ravel()[: slots[-1] + 1]
    has_gaps = len(positions) > len(tokens)
    places = Places(_on(device, positions).int(), _on(device, slots) if has_gaps else None)
    return _on(device, blocks), places


def of_band(options: KernelOptions, device: torch.device, with_heads: bool) -> Tiling:
    right = 0 if options.causal else options.right
    pieces = _Pieces.of(options.documents), _Pieces.of(options.key_documents or options.documents)
    band = options.rows, options.keys, options.left, right, *pieces, device
    key = *band, _stream(device)
    if (tiling := _bands.get(key)) is None:
        tiling = _band(*band)
        weights = (x.kinds.numel() + len(x.rows.positions) for x in (tiling, *_bands.values()))
        if len(_bands) >= _MOST_TILINGS or sum(weights) > _MOST_ENTRIES:
            _bands.clear()
        _bands[key] = tiling
    return replace(tiling, heads=_numbers((options.heads,), device)) if with_heads else tiling


class _Pieces:
    """Boundaries as a cache's key. Equal documents are one tensor."""

    def __init__(self, edges: Tensor) -> None:
        self.edges = edges

    @staticmethod
    def of(documents: Documents | None) -> "_Pieces | None":
        return None if documents is None else _Pieces(documents.boundaries)

    def __hash__(self) -> int:
        return id(self.edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pieces) and other.edges is self.edges


@torch.inference_mode(False)
def _band(
    row_runs: Rows,
    key_runs: Rows,
    left: int | None,
    right: int | None,
    row_pieces: _Pieces | None,
    key_pieces: _Pieces | None,
    device: torch.device,
) -> Tiling:
    rows, keys = (_lengthened(runs, device) for runs in (row_runs, key_runs))
    count, length = (sum(map(len, runs)) for runs in (row_runs, key_runs))
    height, width = len(rows.positions), len(keys.positions)
    row = torch.arange(height + -height % BAND_BLOCK, device=device).clamp_(max=count - 1)
    first, end, diagonal = torch.zeros_like(row), torch.full_like(row, length), row + length - count
    if row_pieces is not None and key_pieces is not None:
        piece = torch.searchsorted(row_pieces.edges, row.int(), right=True)
        first, end = key_pieces.edges[piece - 1], key_pieces.edges[piece]
        diagonal = row + end - row_pieces.edges[piece]
    first = first if left is None else first.maximum(diagonal - left)
    end = end if right is None else end.minimum(diagonal + right + 1)
    (least_first, most_first), (least_end, most_end) = (
        x.view(-1, BAND_BLOCK).aminmax(dim=1, keepdim=True) for x in (first, end)
    )
    starts = torch.arange(0, width, BAND_BLOCK, device=device)
    stops = (starts + BAND_BLOCK).clamp_(max=width)
    is_read = (starts < most_end) & (stops > least_first)
    kinds = is_read.byte() + ((starts >= most_first) & (stops <= least_end))
    bounds = first[:height].int(), end[:height].int()
    return Tiling(kinds[None, None], (BAND_BLOCK,) * 2, None, rows, keys, bounds)


def _lengthened(runs: Rows, device: torch.device) -> Places:
    """To more than one block, since shorter calls would be compiled apart."""
    tokens = _listed(runs).astype(np.int32)
    if len(tokens) > BAND_BLOCK:
        return Places(_on(device, tokens))
    positions = np.pad(tokens, (0, BAND_BLOCK + 1 - len(tokens)), "edge")
    return Places(_on(device, positions), torch.arange(len(tokens), device=device))


def _stream(device: torch.device) -> object:
    """Another stream may not have filled a tiling yet, nor a graph that has not been replayed."""
    if device.type != "cuda":
        return None
    return (
        object() if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device)
    )


def _listed(runs: Rows) -> np.ndarray:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def _numbers(runs: Rows, device: torch.device) -> Tensor:
    return _on(device, _listed(runs).astype(np.int32))


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    return uploaded(torch.from_numpy(values), device)
