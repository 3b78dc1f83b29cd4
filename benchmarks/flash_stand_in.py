"""flash_attn's two functions for packed documents, on the CPU operators that SDPA itself calls.

Tensors are [tokens, H, D] and the log-sum-exp is [H, tokens]. There is no window or dropout.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _calls(
    causal: bool, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **_: Any
) -> Iterator[tuple[slice, slice, bool, bool]]:
    """Rows, keys, whether the call is causal, and whether these rows have had a call before.

    flash_attn aligns the diagonal with the last key and SDPA with the first, so the keys before
    the square get a call of their own.
    """
    documents = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (start, stop), (first, last) in documents:
        corner = last - (stop - start) if causal else first
        yield slice(start, stop), slice(corner, last), causal, False
        if corner > first:
            yield slice(start, stop), slice(first, corner), False, True


def _heads_first(x: Tensor, tokens: slice) -> Tensor:
    return x[None, tokens].transpose(1, 2)


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, **mask: Any
) -> tuple[Tensor, Tensor, None, None]:
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.promote_types(q.dtype, torch.float32))
    for rows, keys, causal, again in _calls(**mask):
        inputs = _heads_first(q, rows), _heads_first(k, keys), _heads_first(v, keys)
        part, part_lse = FORWARD(*inputs, is_causal=causal, scale=softmax_scale)
        if again:
            weight = torch.sigmoid(part_lse - lse[:, rows])[..., None]
            _heads_first(out, rows).lerp_(part, weight.to(out.dtype))
            lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse[0])
        else:
            _heads_first(out, rows).copy_(part)
            lse[:, rows] = part_lse[0]
    return out, lse, None, None


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    softmax_scale: float,
    **mask: Any,
) -> None:
    for rows, keys, causal, again in _calls(**mask):
        inputs = map(_heads_first, (dout, q, k, v, out), (rows, rows, keys, keys, rows))
        grads = BACKWARD(*inputs, softmax_lse[None, :, rows], 0.0, causal, scale=softmax_scale)
        (Tensor.add_ if again else Tensor.copy_)(_heads_first(dq, rows), grads[0])
        _heads_first(dk, keys).copy_(grads[1])
        _heads_first(dv, keys).copy_(grads[2])
