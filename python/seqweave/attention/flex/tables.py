"""A BlockMask as a table of blocks, and as the pattern that the planner reads."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from seqweave.checksum import checksum
from seqweave.plan.sparsity import SparsePattern
from seqweave.randomness import is_capturing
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


_KNOWN = WeakTensorKeyDictionary()


def table_of(lists: Lists) -> Table:
    """Reading a mask waits for its device, so it is done once while its tensors are unchanged."""
    tensors = [x for x in lists[2:] if isinstance(x, Tensor)]
    writes = list(map(writes_to, tensors))
    state = lists[:2], writes, [x.data_ptr() for x in tensors], list(map(id, tensors))
    known = _KNOWN.get(lists.indices)
    if known is None or known[0] != state or None in writes:
        if is_capturing():
            raise RuntimeError(
                "a block_mask is read on first use, which a CUDA graph cannot capture: make it "
                "outside inference mode, and call attention with it once before the capture"
            )
        with without_dispatch_modes(), torch.inference_mode(False):
            table = _read(lists)
        is_same = known is not None and known[1].pattern == table.pattern
        others = [x for x in tensors if x is not lists.indices]  # so that none gives up its id
        known = _KNOWN[lists.indices] = state, known[1] if is_same else table, others
    found: Table = known[1]
    return found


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
