"""Lets one CPU process run attention functions that only a GPU has, on SDPA's CPU kernel."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import flex_attention, varlen

from benchmarks import flash_stand_in
from seqweave.check.ulysses import sdpa
from seqweave.sharded.attention.libraries import route_libraries

_FLASH = """
def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                           dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                           deterministic=False):
    assert not (dropout_p or softmax_scale or causal or max(window_size) >= 0)
    q.data_ptr()
    return each_document(q, k, v, cu_seqlens_q, cu_seqlens_k)
"""


def _each_document(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    pairs = zip(pairwise(rows.tolist()), pairwise(keys.tolist()), strict=True)
    return torch.cat(
        [sdpa(q[None, a:b], k[None, c:d], v[None, c:d])[0] for (a, b), (c, d) in pairs]
    )


@cache
def _give_varlen_a_cpu_kernel() -> None:
    def forward(q: Tensor, k: Tensor, v: Tensor, *given: Any, **named: Any) -> tuple[Tensor, ...]:
        mask = {"cu_seqlens_q": given[0], "cu_seqlens_k": given[1], "causal": any(given[4:5])}
        out, lse, *_ = flash_stand_in._flash_attn_varlen_forward(
            q, k, v, q.shape[2] ** -0.5, **mask
        )
        return out, lse, torch.zeros(2, dtype=torch.uint64)

    def backward(grad: Tensor, *given: Any, **named: Any) -> tuple[Tensor, ...]:
        grads = tuple(map(torch.empty_like, given[:3]))
        mask = {"cu_seqlens_q": given[5], "cu_seqlens_k": given[6], "causal": given[9]}
        scale = grad.shape[2] ** -0.5
        flash_stand_in._flash_attn_varlen_backward(
            grad.contiguous(), *given[:5], *grads, scale, **mask
        )
        return grads

    varlen._varlen_attn.register_kernel("cpu", forward)
    varlen._varlen_attn_backward.register_kernel("cpu", backward)


@contextmanager
def installed(modules: dict[str, ModuleType]) -> Iterator[None]:
    """`mock.patch.dict` would also drop whatever is first imported meanwhile."""
    sys.modules.update(modules)
    route_libraries.cache_clear()
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """`flash_attn_varlen_func`, `varlen_attn`, and the backward of eager `flex_attention`."""
    _give_varlen_a_cpu_kernel()
    module = ModuleType("flash_attn")
    vars(module)["each_document"] = _each_document
    exec(_FLASH, vars(module))
    with (
        installed(dict.fromkeys(["flash_attn", "flash_attn.flash_attn_interface"], module)),
        mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "flex_attention called without")
        yield
