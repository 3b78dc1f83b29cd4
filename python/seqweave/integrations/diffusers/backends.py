"""diffusers' attention backends, whose kernels would see a shard for the whole."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from seqweave.attention.kernels.base import Kernel
from seqweave.attention.kernels.libraries import ForwardOnly
from seqweave.compiling import in_graph
from seqweave.integrations.diffusers.private import (
    attention_backends,
    backend_set_on,
    default_backend,
)
from seqweave.sharded import Sharded
from seqweave.sharded.attention.exchange import attend
from seqweave.sharded.dispatch import as_operator
from seqweave.sharded.fallback import on_whole_tensors

_OF_SDPA = "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_KERNELS = {
    "flash": "flash2",
    "flash_varlen": "flash2",
    "_flash_3": "flash3",
    "_flash_varlen_3": "flash3",
    "sage": "sage",
}
_LEFT_ALONE = {"flex", "sage_varlen"}  # They differ from SDPA, and what they call is split.
_ORIGINALS: dict[str, Callable[..., Tensor]] = {}


def route_backends() -> None:
    """Make each backend hand sharded tensors to `sw.attention`. Others go on as before."""
    backends = attention_backends()
    for name, function in backends.items():
        if "native" not in name.value and not hasattr(function, "seqweave_routes"):
            _ORIGINALS[name.value] = function
            backends[name] = _routed(function, name.value)


def kernel_of(processor: Any) -> str | None:
    """As `sw.attention` names it. None if it has no name there."""
    backend = (backend_set_on(processor) or default_backend()).value
    return "sdpa" if "native" in backend else _KERNELS.get(backend)


@cache
def _forward_of(backend: str) -> Kernel:
    def forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> Tensor:
        causal = {"is_causal": True} if is_causal else {}  # Not all take it.
        return _ORIGINALS[backend](query=q, key=k, value=v, scale=scale, **causal)

    return ForwardOnly(backend, forward)


@in_graph
def _attend(*tokens_first: Tensor, backend: str, **options: Any) -> Tensor | None:
    """Where a backend's forward is not enough, SDPA stands for one that has no name."""
    q, k, v = (x.transpose(1, 2) for x in tokens_first)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tokens_first)
    kernel: Kernel | str | None = _KERNELS.get(backend)
    if options.get("attn_mask") is not None:
        kernel = None
    elif not (kernel or trains or options.get("dropout_p")):
        kernel = _forward_of(backend)
    out = _attend_by_rule(q, k, v, **options, kernel=kernel)
    return None if out is NotImplemented else out.transpose(1, 2)


_attend_by_rule = as_operator(attend)


def _routed(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    is_followed = name in _KERNELS  # The function that it calls is split.

    @wraps(function)
    def backend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if name in _LEFT_ALONE or not any([isinstance(x, Sharded) for x in (query, key, value)]):
            return function(query, key, value, *args, **kwargs)
        options = {name: kwargs[name] for name in _OF_SDPA if name in kwargs}
        mask = options.get("attn_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2:  # of keys
            options["attn_mask"] = mask[:, None, None]
        others = [x for name, x in kwargs.items() if name not in _OF_SDPA and x is not None]
        is_usual = not (args or others) and (mask is None or isinstance(mask, Tensor))
        if is_usual and not (mask is not None and is_followed):
            out = _attend(query, key, value, backend=name, **options)
            if out is not None:
                return out
        if is_followed:
            return function(query, key, value, *args, **kwargs)
        return on_whole_tensors(function, (query, key, value, *args), kwargs)

    vars(backend)["seqweave_routes"] = True
    return backend
