"""Dropout: a mask of its own for each rank's rows, and one for those that all ranks hold.

It takes one draw from the generator that the ranks share, so they stay in step, and a
checkpoint's rerun finds the same masks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.compiling import TAGS
from seqweave.randomness import is_capturing
from seqweave.sharded import runs
from seqweave.sharded.aliases import note_write
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import local, placed, rule


@rule("dropout")
def _dropout(
    func: Any,
    x: Sharded,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **kwargs: Any,
) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    if p == 0 or not kwargs.get("train", training):
        return x
    rows, rank = local(x), x.cut.ranks.rank
    held = runs.stored(x.cut.runs, rank)
    lengths, are_shared = [length for length, _ in held], [owner == EVERY for _, owner in held]
    seed = torch.randint(2**62, (), device="cpu")
    kept = _kept(rows.detach(), seed, p, x.cut.dim, rank, lengths, are_shared)
    scale = 1 / (1 - p) if p < 1 else 0
    if not inplace:
        return placed(rows * kept * scale, x.cut, like=x)
    rows.mul_(kept).mul_(scale)
    note_write(x, rows)
    return x


@torch.library.custom_op("seqweave::dropout_mask", mutates_args=(), tags=TAGS)
def _kept(
    x: Tensor,
    seed: Tensor,
    p: float,
    dim: int,
    rank: int,
    lengths: Sequence[int],
    are_shared: Sequence[bool],
) -> Tensor:
    if is_capturing():
        raise RuntimeError("dropout cannot be captured: every replay would repeat one mask")
    shared, own = (torch.Generator(x.device).manual_seed(int(seed) + n) for n in (0, 1 + rank))
    kept = x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - p, generator=own)
    for piece, is_shared in zip(kept.split_with_sizes(lengths, dim), are_shared, strict=True):
        if is_shared:
            piece.copy_(kept.new_empty(piece.shape).bernoulli_(1 - p, generator=shared))
    return kept


@_kept.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)
