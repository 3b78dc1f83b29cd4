"""torch's ring attention, around the CPU operators that SDPA itself calls."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

from benchmarks.flash_stand_in import BACKWARD, FORWARD

_TOKENS = 2  # the dimension, in [B, H, s, D]


def _configure(balanced: bool) -> None:
    ring.set_rotate_method("alltoall")  # The default gathers all keys first, and overlaps less.
    ring._cp_options.enable_load_balance = balanced


def _backward(
    *, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, **rest: Any
) -> tuple[Tensor, ...]:
    return BACKWARD(grad, query, key, value, dropout_p=0.0, **rest)


class RingAttention(torch.autograd.Function):
    """On [B, H, s, D]. `balanced` says that causal shards are in zigzag order."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: dist.ProcessGroup,
        causal: bool,
        balanced: bool,
    ) -> Tensor:
        _configure(balanced)
        out, lse = ring._templated_ring_attention(group, _TOKENS, FORWARD, q, k, v, causal)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = group, causal, balanced
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, causal, balanced = ctx.settings
        _configure(balanced)
        grads = ring._templated_ring_attention_backward(
            group, _TOKENS, _backward, grad, "grad", *ctx.saved_tensors, causal
        )
        return *grads, None, None, None
