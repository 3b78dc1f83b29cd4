"""torch's ring attention, around the local kernel that seqweave itself would take."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor.experimental._context_parallel import _attention

from seqweave.attention.kernels.base import KernelOptions, KernelResult
from seqweave.attention.kernels.sdpa import Mixed, default_kernel

ring: Any = _attention
_TOKENS = 2  # the dimension, in [B, H, s, D]


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup, causal: bool, balanced: bool
) -> Tensor:
    """On equal [B, s, H, D]. `balanced` says that causal shards are in zigzag order."""
    out: Tensor = _Ring.apply(*_swapped(q, k, v), group, causal, balanced)
    return out.transpose(1, 2)


def _swapped(*tensors: Any) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _configure(balanced: bool) -> None:
    ring.set_rotate_method("alltoall")  # The default gathers all keys first, and overlaps less.
    ring._cp_options.enable_load_balance = balanced


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup, causal: bool, balanced: bool
    ) -> Tensor:
        widths, needs = (k.shape[3], v.shape[3]), frozenset({"backward", "grouped_heads"})
        kernel = default_kernel(q.device, q.dtype, widths, k.shape[2], True, False, needs)
        kernel = kernel.cudnn if isinstance(kernel, Mixed) else kernel
        options = KernelOptions(q.shape[3] ** -0.5, training=True)

        def attend(*qkv: Tensor, is_causal: bool, **_: object) -> Any:
            q, k, v = _swapped(*qkv)
            out, lse, *rest = kernel.forward(q, k, v, options._replace(causal=is_causal))
            return out.transpose(1, 2), lse, rest

        _configure(balanced)
        out, lse, rest = ring._templated_ring_attention(group, _TOKENS, attend, q, k, v, causal)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = group, causal, balanced, kernel, options, rest
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, causal, balanced, kernel, options, rest = ctx.settings

        def differentiate(*, logsumexp: Tensor, is_causal: bool, **given: Tensor) -> Any:
            *tensors, out = _swapped(*map(given.get, ("grad", "query", "key", "value", "out")))
            result = KernelResult(out, logsumexp, *rest)
            return _swapped(
                *kernel.backward(*tensors, result, options._replace(causal=is_causal))[:3]
            )

        _configure(balanced)
        grads = ring._templated_ring_attention_backward(
            group, _TOKENS, differentiate, grad, "grad", *ctx.saved_tensors, causal
        )
        return *grads, None, None, None
