"""A BlockMask as a table of blocks, and as the pattern that the planner reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from seqweave.checksum import checksum
from seqweave.plan.sparsity import SparsePattern
from seqweave.randomness import is_capturing
from seqweave.readback import read_later
from seqweave.torch_private import without_dispatch_modes, writes_to

EMPTY, PARTIAL, FULL = range(3)
_ENTRIES_AT_ONCE = 2**22


class Lists(NamedTuple):
    """A BlockMask's lists of the key blocks that each row of blocks reads."""

    lengths: tuple[int, int]
    block: tuple[int, int]
    counts: Tensor
    indices: Tensor
    full_counts: Tensor | None
    full_indices: Tensor | None

    @staticmethod
    def of(mask: Any) -> "Lists":
        partial = mask.kv_num_blocks, mask.kv_indices
        full = mask.full_kv_num_blocks, mask.full_kv_indices
        return Lists(tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), *partial, *full)


@dataclass(frozen=True, eq=False)
class Table:
    kinds: Tensor  # [B or 1, H or 1, row blocks, key blocks]
    pattern: SparsePattern
    tilings: dict[Any, Any] = field(default_factory=dict)

    def check(self, q: Tensor, has_blocks: bool) -> None:
        if has_blocks:
            raise ValueError("give either blocks or a block_mask")
        given, whole = self.kinds.shape[:2], (q.shape[0], q.shape[2])
        if any(size not in (1, full) for size, full in zip(given, whole, strict=True)):
            raise ValueError(
                f"block_mask is for {given[0]} samples and {given[1]} heads, but each must be 1 "
                f"or q's {whole[0]} and {whole[1]}"
            )


class _Reading:
    """A mask's table, and a copy of the entries that it was made from."""

    def __init__(self, lists: Lists) -> None:
        self.table, self._sizes = _read(lists), _sizes(lists)
        self._copies = [
            x.clone()
            for counts, indices in (lists[2:4], lists[4:])
            if isinstance(counts, Tensor) and isinstance(indices, Tensor)
            for x in (counts, indices[..., : int(counts.max())])
        ]
        self._state = _state(lists)
        self._was_stale: Callable[[], bool] = bool

    def holds_for(self, lists: Lists) -> bool:
        """A GPU is not waited for unless torch has counted a write, or cannot count them."""
        if _sizes(lists) != self._sizes:
            return False
        state, before = _state(lists), self._state
        is_trusted = lists.counts.is_cuda and state == before and None not in state
        if is_capturing():
            return is_trusted
        was_stale, self._was_stale = self._was_stale(), bool
        if was_stale:
            del _KNOWN[lists.indices]
            raise RuntimeError(
                "the last call used block_mask's old blocks, after a collective or a kernel had "
                "written to its lists. Make a new BlockMask from clones of them"
            )
        pairs = zip(_tensors(lists), self._copies, strict=True)
        differs = torch.stack([(x[..., : old.shape[-1]] != old).any() for x, old in pairs]).any()
        if is_trusted:
            self._was_stale = read_later(differs)
        self._state = state
        return is_trusted or not differs


def _tensors(lists: Lists) -> list[Tensor]:
    return [x for x in lists[2:] if isinstance(x, Tensor)]


def _sizes(lists: Lists) -> object:
    return lists[:2], [x.shape for x in _tensors(lists)]


def _state(lists: Lists) -> list[int | None]:
    return [n for x in _tensors(lists) for n in (id(x), x.data_ptr(), writes_to(x))]


_KNOWN = WeakTensorKeyDictionary()


def table_of(lists: Lists) -> Table:
    """Reading a mask waits for its device, so it is done once while its tensors are unchanged."""
    known: _Reading | None = _KNOWN.get(lists.indices)
    with without_dispatch_modes(), torch.inference_mode(False):
        if known is None or not known.holds_for(lists):
            if is_capturing():
                raise RuntimeError(
                    "a block_mask is read on first use, which a CUDA graph cannot capture: make it "
                    "outside inference mode, and call attention with it once before the capture"
                )
            known = _KNOWN[lists.indices] = _Reading(lists)
    return known.table


def _read(lists: Lists) -> Table:
    shape = [max(1, -(-n // size)) for n, size in zip(lists.lengths, lists.block, strict=True)]
    given = lists.counts.shape
    if len(given) > 3 or given[-1] < shape[0]:
        raise ValueError(
            f"block_mask lists {list(given)} rows of blocks, but its length needs {shape[0]}"
        )
    samples, heads, _ = (1, 1, *given)[-3:]
    kinds = lists.counts.new_zeros(samples * heads * given[-1], shape[1] + 1, dtype=torch.uint8)
    for kind, counts, indices in (PARTIAL, *lists[2:4]), (FULL, *lists[4:]):
        if isinstance(counts, Tensor) and isinstance(indices, Tensor):
            _mark(kinds, kind, counts.reshape(-1, 1), indices.flatten(0, -2))
    kinds = kinds.view(samples, heads, given[-1], -1)[:, :, : shape[0], :-1]
    by_head = kinds.new_zeros(heads, shape[0], dtype=torch.int64)
    by_key = kinds.new_zeros(shape, dtype=torch.uint8 if samples * heads < 256 else torch.int32)
    for place, plane in enumerate(kinds.flatten(0, 1)):  # A sum of all would widen all at once.
        is_read = plane.clamp(max=1)
        by_head[place % heads] += is_read.sum(1, dtype=torch.int32)
        by_key += is_read
    pattern = SparsePattern(
        *lists.lengths,
        block=lists.block,
        digest=int(checksum(kinds)),
        samples=samples,
        by_head=by_head.cpu().numpy(),
        by_key=by_key.cpu().numpy(),
    )
    return Table(kinds, pattern)


def _mark(kinds: Tensor, kind: int, counts: Tensor, indices: Tensor) -> None:
    """Entries past a row's count, or past the keys, go to the spare last column."""
    indices, spare = indices[:, : int(counts.max())], kinds.shape[1] - 1
    places = torch.arange(indices.shape[1], dtype=counts.dtype, device=counts.device)
    step = max(1, _ENTRIES_AT_ONCE // max(1, indices.shape[1]))
    for rows, count, listed in zip(*(x.split(step) for x in (kinds, counts, indices)), strict=True):
        rows.scatter_(1, torch.where(places < count, listed, spare).clamp_(0, spare).long(), kind)
