"""Attention's arguments, and the checks that one rank can make alone."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqweave.attention.kernels.base import Kernel
from seqweave.attention.kernels.plain import Attention
from seqweave.attention.norm_rope import NormRope
from seqweave.plan.blocks import MaskBlock
from seqweave.plan.orders import Order, OrderChoice, check_order
from seqweave.plan.pattern import document_edges
from seqweave.plan.problem import Pipeline
from seqweave.tensors import unless_dense
from seqweave_ops.layout import FLOAT_DTYPES

KernelChoice = Kernel | Attention | str | None
Integers = Sequence[int] | Tensor
Blocks = Sequence[Sequence[int]] | Tensor
WIRE_DTYPES = torch.bfloat16, torch.float16, torch.float8_e4m3fn

Required = TypeVar("Required")
Optional = TypeVar("Optional")


class Inputs(NamedTuple, Generic[Required, Optional]):
    """The tensor arguments, with those of `qk_transform`, or one fact about each."""

    q: Required
    k: Required
    v: Required
    attn_mask: Optional
    sinks: Optional
    q_weight: Optional
    k_weight: Optional
    cos: Optional
    sin: Optional


class Options(NamedTuple):
    """The other arguments. `normalized` makes equal meanings compare equal between ranks."""

    is_causal: bool = False
    scale: float | None = None
    dropout_p: float = 0.0
    window: Sequence[int | None] | None = None
    cu_seqlens: Integers | None = None
    replicated: Sequence[int] = (0, 0)
    # A tensor holds a kernel's id in a compiled graph. An error says why none could be made.
    kernel: KernelChoice | Tensor | Exception = None
    chunks: int | str | Pipeline = "auto"
    wire_dtype: torch.dtype | None = None
    sizes: Integers | None = None
    key_sizes: Integers | None = None
    check: bool = True
    qk_transform: NormRope | None = None
    order: OrderChoice | Tensor = None
    blocks: Blocks | None = None
    softcap: float | None = None

    def normalized(self, ranks: int) -> "Options":
        if not 0 <= self.dropout_p <= 1:
            raise ValueError(f"dropout_p must be between 0 and 1, got {self.dropout_p}")
        chunks = self.chunks
        chunks = int(chunks) if isinstance(chunks, Integral) else chunks
        if isinstance(self.scale, Tensor) and self.scale.requires_grad:
            raise ValueError("scale gets no gradient; multiply q by a learned one instead")
        is_depth = isinstance(chunks, int) and chunks >= 1
        if not (is_depth or chunks == "auto" or isinstance(chunks, Pipeline)):
            raise ValueError(f'chunks must be "auto", a Pipeline or at least 1, got {chunks!r}')
        if self.wire_dtype is not None and self.wire_dtype not in WIRE_DTYPES:
            raise ValueError(f"wire_dtype must be one of {WIRE_DTYPES}, got {self.wire_dtype!r}")
        if not isinstance(self.qk_transform, NormRope | None):
            got = type(self.qk_transform).__name__
            raise ValueError(f"qk_transform must be a NormRope, got {got}")
        if isinstance(chunks, Pipeline) and ranks > 1 and ranks % chunks.row_groups:
            raise ValueError(f"row_groups={chunks.row_groups} does not divide the {ranks} ranks")
        if isinstance(chunks, Pipeline) and ranks == 1:
            chunks = replace(chunks, row_groups=1)
        order = _order(self.order) if isinstance(self.order, Tensor) else self.order
        check_order(order)
        edges = _on_host("cu_seqlens", self.cu_seqlens)
        return Options(
            bool(self.is_causal),
            None if self.scale is None else float(self.scale),
            float(self.dropout_p),
            _window(self.window),
            None if edges is None else document_edges(edges),
            _counts("replicated", self.replicated, 2),
            self.kernel,
            chunks,
            self.wire_dtype,
            None if self.sizes is None else _counts("sizes", self.sizes, ranks),
            None if self.key_sizes is None else _counts("key_sizes", self.key_sizes, ranks),
            self.check,
            self.qk_transform,
            order if ranks > 1 else None,
            None if self.blocks is None else _blocks(self.blocks),
            None if self.softcap is None else _softcap(self.softcap),
        )


def _on_host(name: str, values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    if not values.is_cpu:
        raise ValueError(f"{name} must be a list or a CPU tensor, but is on {values.device}")
    return values.tolist()


def _counts(name: str, values: Any, length: int | None = None) -> tuple[int, ...]:
    values = _on_host(name, values)
    try:
        counts = tuple(map(operator.index, values))
    except TypeError:
        raise ValueError(f"{name} must be a sequence of integers, got {values!r}") from None
    if min(counts, default=0) < 0 or length not in (None, len(counts)):
        raise ValueError(f"{name} must be {length or 'all'} integers >= 0, got {list(counts)}")
    return counts


def _order(rows: Tensor) -> Order:
    if rows.dim() != 2 or len(rows) != 2:
        raise ValueError(f"order must have a row of lengths and one of owners, got {rows}")
    return Order(*_on_host("order", rows))


def _softcap(softcap: float) -> float:
    if isinstance(softcap, Tensor) and softcap.requires_grad:
        raise ValueError("softcap gets no gradient, so it cannot be learned")
    if not 0 < float(softcap) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {softcap!r}")
    return float(softcap)


def _window(window: Any) -> tuple[int | None, ...] | None:
    """None or FlashAttention's -1 leaves a side unbounded."""
    if window is None:
        return None
    if not isinstance(window, Sequence) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {window!r}")
    sides = tuple(None if side in (None, -1) else _counts("window", [side])[0] for side in window)
    return None if sides == (None, None) else sides


def _blocks(blocks: Blocks) -> tuple[MaskBlock, ...]:
    checked = []
    for given in _on_host("blocks", blocks):
        edges = _counts("each of blocks", given)
        if len(edges) not in (4, 5) or edges[0] > edges[1] or edges[2] > edges[3]:
            raise ValueError(
                "each of blocks must be (row_start, row_stop, key_start, key_stop), with starts "
                f"not past their stops, and perhaps whether it is causal, got {list(edges)}"
            )
        checked.append(MaskBlock._make((*edges[:4], any(edges[4:]))))
    return tuple(checked)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that SDPA would cast `tensor` to."""
    device = tensor.device.type
    if tensor.dtype in FLOAT_DTYPES[:3] and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def check_tensors(
    inputs: Inputs[Tensor, Tensor | None], dtype: torch.dtype, autocast: bool
) -> None:
    q, k, v, mask, sinks = inputs[:5]
    for name, tensor in zip(inputs._fields, inputs, strict=True):
        if tensor is None and name not in "qkv":
            continue
        if kind := unless_dense(tensor):
            raise ValueError(f"{name} must be a tensor that is dense, got {kind}")
        assert tensor is not None
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")

    if (
        not q.dim() == k.dim() == v.dim() == 4
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or 0 in (*q.shape[2:], *v.shape[2:])
        or q.shape[2] % k.shape[2]
    ):
        raise ValueError(
            "q, k and v must be [B, s, H, D], [B, t, Hkv, D] and [B, t, Hkv, Dv], with H a "
            f"multiple of Hkv, got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    castable = FLOAT_DTYPES[:3] if autocast and dtype != torch.float64 else (dtype,)
    if dtype not in FLOAT_DTYPES or any(x.dtype not in castable for x in (q, k, v)):
        raise ValueError(
            f"q, k and v must share one of {FLOAT_DTYPES}, got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, *castable):
        raise ValueError(f"attn_mask must be bool, float32 or {dtype}, got {mask.dtype}")
    if sinks is not None and (sinks.shape != q.shape[2:3] or sinks.dtype not in FLOAT_DTYPES):
        raise ValueError(
            f"sinks must be one float for each of the {q.shape[2]} heads, "
            f"got {sinks.dtype} {list(sinks.shape)}"
        )
