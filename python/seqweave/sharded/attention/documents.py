"""Attention in FlashAttention's terms: tokens come before heads, and documents lie end to end."""

from collections.abc import Callable
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from seqweave.sharded.attention.exchange import Layout, attend, attention_among
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.tensor import whole
from seqweave.torch_private import break_graph, is_tracing, without_dispatch_modes, writes_to

FEW = 4  # documents, which are as fast in calls of their own

_READ = WeakTensorKeyDictionary()


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, window: Any, **options: Any
) -> Any:
    """Of [B, tokens, H, D], or NotImplemented. The diagonal ends at the last row and key."""
    left, right = (None if side is None or side < 0 else side for side in window)
    is_causal, right = is_causal or right == 0, None if is_causal else right or None
    window = None if left is None and right is None else (left, right)
    if q.shape[1] != k.shape[1] and window is not None:
        return NotImplemented
    if q.shape[1] != k.shape[1] and is_causal:
        if "row_ranges" not in getattr(options.get("kernel"), "abilities", ["row_ranges"]):
            return NotImplemented
        is_causal, options = False, {**options, "blocks": [(0, q.shape[1], 0, k.shape[1], 1)]}
    options = {**options, "is_causal": is_causal, "window": window}
    if not any([isinstance(x, Sharded) for x in (q, k, v)]):  # such as a text's padding
        return _on_all_ranks(q, k, v, options)
    q, k, v = [x.transpose(1, 2) for x in (q, k, v)]
    out = attend(q, k, v, enable_gqa=True, **options)
    return out if out is NotImplemented else out.transpose(1, 2)


def _on_all_ranks(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    return attention_among(None, whole(q), whole(k), whole(v), **options)


def attend_documents(
    q: Tensor, k: Tensor, v: Tensor, row_edges: Tensor, key_edges: Tensor, **options: Any
) -> Any:
    """Of [tokens, H, D], or NotImplemented. Rows that are in no document get zeros."""

    def attend_to(rows: slice, keys: slice, **more: Any) -> Any:
        out = attend_batch(q[None, rows], k[None, keys], v[None, keys], **options, **more)
        return out if out is NotImplemented else out[0]

    if is_tracing():
        if row_edges is not key_edges or len(q) != len(k):
            break_graph("attention whose queries and keys have boundaries of their own")
        end = torch.full((1,), q.shape[0], dtype=row_edges.dtype, device="cpu")
        edges = torch.cat([whole(row_edges).cpu(), end])
        return attend_to(slice(None), slice(None), cu_seqlens=edges)
    rows, keys = _on_host(row_edges), _on_host(key_edges)
    if not (_fits(rows, q) and _fits(keys, k)) or len(rows) != len(keys) or rows[-1] == 0:
        return NotImplemented
    if rows == keys and _suits_one_call(q, len(rows) - 1):
        parts = [attend_to(slice(rows[-1]), slice(rows[-1]), cu_seqlens=rows)]
    else:
        parts = _each_document(attend_to, q, v, rows, keys)
    if any(part is NotImplemented for part in parts):
        return NotImplemented
    if rows[-1] < len(q):
        parts.append(_zeros(q[rows[-1] :], v))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _each_document(
    attend_to: Callable[..., Any], q: Tensor, v: Tensor, rows: list[int], keys: list[int]
) -> list[Any]:
    parts = []
    for down, across in zip(*(starmap(slice, pairwise(x)) for x in (rows, keys)), strict=True):
        if down.start < down.stop:
            is_blind = across.start == across.stop
            parts.append(_zeros(q[down], v) if is_blind else attend_to(down, across))
    return parts


def _zeros(q: Tensor, v: Tensor) -> Tensor:
    return torch.zeros_like(q[..., :1]).expand(-1, -1, v.shape[-1])


def _suits_one_call(x: Tensor, documents: int) -> bool:
    """Rows that all ranks hold between the samples would have it cut anew."""
    layout = Layout.of(x.cut) if isinstance(x, Sharded) else None
    return layout is not None and documents > (1 if layout[1:] == ((0, 0), None) else FEW)


def _fits(edges: list[int], x: Tensor) -> bool:
    return len(edges) > 1 and edges[0] == 0 and edges == sorted(edges) and edges[-1] <= len(x)


def _on_host(edges: Tensor) -> list[int]:
    """Layers mostly share one tensor, and each reading waits for the device."""
    edges = whole(edges)
    writes, known = writes_to(edges), _READ.get(edges)
    if known is None or writes is None or known[0] != writes or edges.is_cpu:
        with without_dispatch_modes():
            known = _READ[edges] = writes, edges.tolist()
    values: list[int] = known[1]
    return values
