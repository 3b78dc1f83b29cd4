"""cuDNN needs a real driver, so torch's operators that call it are replaced by their shapes."""

import functools
import warnings

import torch

from stand_in_gpu import library

ATTENTION = "cudnn_attention"


def _launch_attention(direction, tensors, dropout_p, is_causal):
    """Named by what torch keys its graphs on (MHAParams in its MHA.cpp)."""
    layouts = [None if x is None else (tuple(x.shape), x.stride()) for x in tensors]
    library.launch(f"{ATTENTION} {direction} {tensors[0].dtype} {layouts} {dropout_p} {is_causal}")


def _attention(q, k, v, bias, cu_q, cu_k, max_q, max_k, _, p=0.0, causal=False, *__, **___):
    _launch_attention("forward", (q, k, v, bias), p, causal)
    order = sorted(range(q.dim() - 1), key=q.stride, reverse=True)
    shape = *q.shape[:-1], v.shape[-1]
    out = torch.empty_permuted(shape, [*order, q.dim() - 1], dtype=q.dtype, device=q.device)
    lse = q.new_empty(*q.shape[:-1], 1, dtype=torch.float32)
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, lse, cu_q, cu_k, max_q, max_k, seed, offset, None


def _attention_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, **_):
    *_, dropout_p, is_causal = rest
    _launch_attention("backward", (q, k, v, bias), dropout_p, is_causal)
    return tuple(map(torch.empty_like, (q, k, v)))


def _shapes_of(operator):
    def on_meta(x):
        return torch.empty_like(x, device="meta") if isinstance(x, torch.Tensor) else x

    def replacement(*arguments):
        library.launch(str(operator))
        return torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_like(x, device=arguments[0].device),
            operator(*map(on_meta, arguments)),
        )

    return replacement


@functools.cache  # The replacements last as long as the result does.
def replace_operators():
    aten = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        aten.impl("_cudnn_attention_forward", _attention, "CUDA")
        aten.impl("_cudnn_attention_backward", _attention_backward, "CUDA")
        for name in "convolution", "convolution_backward":
            aten.impl(name, _shapes_of(getattr(torch.ops.aten, name).default), "CUDA")
    return aten
