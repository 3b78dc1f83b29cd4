"""diffusers' attention backends, whose kernels would see a shard for the whole."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from seqweave.compiling import in_graph
from seqweave.integrations.diffusers.private import (
    attention_backends,
    backend_set_on,
    default_backend,
)
from seqweave.sharded import Sharded, whole
from seqweave.sharded.dispatch import as_operator
from seqweave.sharded.products import attend

_OF_SDPA = "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
# By what a backend's name holds; the first that fits.
_KERNELS = {
    "flash_4": "flash4",
    "flash_3": "flash3",
    "varlen_3": "flash3",
    "flash": "flash2",
    "sage": "sage",
}


def route_backends() -> None:
    """Make each backend hand sharded tensors to `sw.attention`. Others go on as before."""
    backends = attention_backends()
    for name, function in backends.items():
        if "native" not in name.value and not hasattr(function, "seqweave_kernel"):
            backends[name] = _routed(function, _kernel_for(name.value))


def kernel_of(processor: Any) -> str | None:
    return _kernel_for((backend_set_on(processor) or default_backend()).value)


def _kernel_for(backend: str) -> str | None:
    """A kernel from the hub is no module that seqweave could import, so SDPA stands for it."""
    if backend.endswith("_hub") or "native" in backend:
        return None
    kernels = [kernel for part, kernel in _KERNELS.items() if part in backend]
    return kernels[0] if kernels else None


@in_graph
def _attend(*tokens_first: Tensor, **options: Any) -> Tensor | None:
    q, k, v = (x.transpose(1, 2) for x in tokens_first)
    out = _attend_by_rule(q, k, v, **options)
    return None if out is NotImplemented else out.transpose(1, 2)


_attend_by_rule = as_operator(attend)


def _routed(function: Callable[..., Tensor], kernel: str | None) -> Callable[..., Tensor]:
    @wraps(function)
    def backend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not any([isinstance(x, Sharded) for x in (query, key, value)]):
            return function(query, key, value, *args, **kwargs)
        options = {name: kwargs[name] for name in _OF_SDPA if name in kwargs}
        if (mask := options.get("attn_mask")) is not None and mask.dim() == 2:  # of keys
            options["attn_mask"] = mask[:, None, None]
        others = [x for name, x in kwargs.items() if name not in _OF_SDPA and x is not None]
        out = None if args or others else _attend(query, key, value, **options, kernel=kernel)
        if out is not None:
            return out
        kwargs = {name: whole(x) for name, x in kwargs.items()}
        return function(whole(query), whole(key), whole(value), *args, **kwargs)

    vars(backend)["seqweave_kernel"] = kernel
    return backend
