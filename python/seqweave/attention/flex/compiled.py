"""Attends to a tiling with torch's compiled FlexAttention."""

from functools import cache
from math import e, gcd, log2
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.dlpack import to_dlpack

from seqweave.attention.flex.tables import FULL, PARTIAL
from seqweave.attention.flex.tilings import Mod, Tiling
from seqweave.attention.kernels.fused import aligned
from seqweave.torch_private import (
    may_vary,
    with_autograd,
    without_recompile_limit,
    without_recomputation,
)

_SMALLEST = 16  # side of a product in Triton
_STEPS = "BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"
_LISTS = (
    *("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"),
    *("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"),
)
_ZERO = torch.zeros((), device="cpu")
_ROW_COUNTS = "kv_num_blocks", "full_kv_num_blocks"


def takes(q: Tensor, v: Tensor, tiling: Tiling) -> bool:
    is_large = min(q.shape[3], v.shape[3]) >= _SMALLEST and gcd(*tiling.block) % _SMALLEST == 0
    return q.is_cuda and q.dtype != torch.float64 and is_large and compiler_is_on()


def compiler_is_on() -> bool:
    """Run eagerly, FlexAttention would hold all scores and read no list."""
    with without_recompile_limit():
        return bool(_marked_if_compiled(_ZERO))


@torch.compile(backend="eager")
def _marked_if_compiled(zero: Tensor) -> Tensor:
    return zero + torch.compiler.is_compiling()


class _Layout(NamedTuple):
    """Torch compiles for each number of heads, so where it may, key heads pose as samples."""

    key_heads: int | None

    @staticmethod
    def of(k: Tensor, tiling: Tiling) -> "_Layout":
        return _Layout(k.shape[2] if len(k) == 1 and tiling.heads is None else None)

    def theirs(self, x: Tensor) -> Tensor:
        # Other strides would compile again, and so would another offset or base.
        x = torch.from_dlpack(to_dlpack(aligned(x.detach())))
        if self.key_heads is not None:
            x = x[0].unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        return x.transpose(1, 2).detach()

    def ours(self, x: Tensor) -> Tensor:
        if self.key_heads is None:
            return x.transpose(1, 2)
        return x.permute(2, 0, 1, 3).flatten(1, 2)[None]


def forward(
    q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, *arguments: Any
) -> tuple[Tensor, Tensor]:
    layout = _Layout.of(k, tiling)
    out, lse = _run([*map(layout.theirs, (q, k, v))], _lists(tiling), tiling, *arguments)
    return layout.ours(out), lse.reshape(len(q), q.shape[2], -1)


def backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiling: Tiling,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """Torch offers its backward only behind its forward.

    So a forward runs over no blocks, and what it saved is exchanged for the real values.
    """
    layout, lists, saved = _Layout.of(k, tiling), _lists(tiling), list[Tensor]()
    idle = {name: may_vary(torch.zeros_like(lists[name]), 2) for name in _ROW_COUNTS}

    def keep(tensor: Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    with with_autograd(), torch.autograd.graph.saved_tensors_hooks(keep, saved.__getitem__):
        inputs = [layout.theirs(x).requires_grad_() for x in (q, k, v)]
        own_out, like = _run(inputs, lists | idle, tiling, *arguments)
    real = {idle[name].data_ptr(): lists[name] for name in idle}
    saved[:] = (real.get(x.data_ptr(), x) for x in saved)
    own_out.data.copy_(layout.theirs(out))
    callers = {x.data_ptr() for x in tiling.operands}
    own = (x for x in saved if x.data_ptr() not in callers)
    own_lse = next(x for x in own if (x.shape, x.dtype) == (like.shape, like.dtype))
    torch.mul(lse.reshape(like.shape), log2(e), out=own_lse)  # Its kernels work in base 2.
    with with_autograd():
        grads = torch.autograd.grad(own_out, inputs, layout.theirs(grad))
    saved.clear()
    return tuple(map(layout.ours, grads))


def _run(
    qkv: list[Tensor],
    lists: dict[str, Tensor],
    tiling: Tiling,
    sees: Mod,
    changed: Mod | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    for x in qkv:
        may_vary(x, 2, *[0] * (tiling.heads is None))
    for x in tiling.operands:
        may_vary(x, *range(x.dim()))
    step = gcd(*tiling.block, 128)
    # Its kernel for decoding would be compiled apart for each short call.
    options = {"BACKEND": "TRITON"} | (dict.fromkeys(_STEPS, step) if step < 128 else {})
    with without_recompile_limit(), without_recomputation():
        out, lse = _compiled()(*qkv, lists, tiling.block, sees, changed, scale, options)
    return out, lse


def _lists(tiling: Tiling) -> dict[str, Tensor]:
    if "lists" not in tiling.derived:
        tiling.derived["lists"] = _listed(tiling)
    return dict(tiling.derived["lists"])


@torch.inference_mode(False)
def _listed(tiling: Tiling) -> dict[str, Tensor]:
    lists: list[Tensor] = []
    for kinds in tiling.kinds, tiling.kinds.mT:
        for kind in PARTIAL, FULL:
            is_listed = (kinds == kind).byte().contiguous()
            counts = is_listed.sum(-1, dtype=torch.int32)
            indices = is_listed.argsort(dim=-1, descending=True, stable=True).int()
            lists += may_vary(counts, 2), may_vary(indices, 2, 3)
    for table in tiling.rows.positions, tiling.keys.positions, *(tiling.bounds or ()):
        may_vary(table, 0)
    if tiling.gaps is not None:
        may_vary(tiling.gaps[0], 0)
        may_vary(tiling.gaps[1], 2, 3)
    return dict(zip(_LISTS, lists, strict=True))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lists: dict[str, Any],
    block: tuple[int, int],
    sees: Mod,
    changed: Mod | None,
    scale: float,
    options: Any,
) -> tuple[Tensor, Tensor]:
    mask = BlockMask((q.shape[2], k.shape[2]), **lists, BLOCK_SIZE=block, mask_mod=sees)
    out, others = flex_attention(
        q,
        k,
        v,
        changed,
        mask,
        scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=True),
    )
    assert others.lse is not None
    return out, others.lse


@cache
def _compiled() -> Any:
    return torch.compile(_attend, fullgraph=True)
