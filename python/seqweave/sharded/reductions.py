"""Rules for operators that work along given dimensions. Sums over the cut are all-reduced."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.names import name_of
from seqweave.sharded.pointwise import pointwise
from seqweave.sharded.proxy import Proxy, Sharded
from seqweave.sharded.ranks import Cut, joined, once, summed
from seqweave.sharded.recipes import step
from seqweave.sharded.tensor import local, placed, rule
from seqweave.tensors import at_least_fp32

# Where `dim` stands after the input, if not first.
_PLACE = {
    "norm": 1,
    "linalg_norm": 1,
    "linalg_vector_norm": 1,
    "normalize": 1,
    "roll": 1,
    "topk": 1,
}


def _dims(func: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> list[int] | None:
    """None stands for all, and for a default that differs between operators."""
    place = _PLACE.get(name_of(func)[0], 0)
    given = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims"))
    if given is None or isinstance(given, bool):
        return None
    dims = given if isinstance(given, (list, tuple)) else [given]
    return [int(dim) % x.ndim for dim in dims] or None


@rule(
    "softmax log_softmax cumsum cumprod normalize glu roll sort argsort topk argmax "
    "argmin all any prod logsumexp norm linalg_norm linalg_vector_norm var_mean std_mean"
)
def _along(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    dims = _dims(func, x, args, kwargs) if isinstance(x, Sharded) else None
    if dims is None or x.cut.dim in dims or any(isinstance(a, Proxy) for a in args):
        return NotImplemented
    rows = local(x)
    result = step(func, rows, *args, **kwargs)

    def cut(part: Tensor) -> Tensor:
        gone = 0 if part.dim() == rows.dim() else len([dim for dim in dims if dim < x.cut.dim])
        return placed(part, x.cut, x.cut.dim - gone)

    if isinstance(result, Tensor):
        return cut(result)
    return type(result)([cut(part) for part in result])


@rule("flip")
def _flip(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _along(func, x, args) if len(args) > 1 else _along(func, x, *args, **kwargs)


@rule("max min")
def _extreme(func: Any, *args: Any, **kwargs: Any) -> Any:
    is_binary = "other" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor))
    if len(args) == 1 and not kwargs:
        return _largest(torch.amax if name_of(func)[0] == "max" else torch.amin, *args)
    return (pointwise if is_binary else _along)(func, *args, **kwargs)


@rule("amax amin")
def _largest(func: Any, x: Sharded, dim: Any = (), keepdim: bool = False) -> Any:
    """Quantizers take their scales so. A gradient is shared among ties, so that gathers."""
    result = _along(func, x, dim, keepdim)
    cut = x.cut
    is_wanted = x.requires_grad and torch.is_grad_enabled()
    if result is not NotImplemented or is_wanted or runs.is_thin(cut.runs, cut.ranks.size):
        return result
    ranks = cut.ranks
    each = Cut(0, runs.even(ranks.size, ranks.size), ranks)
    return func(joined(func(local(x), dim, keepdim)[None], each), 0)


@rule("sum mean")
def _sum(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = _along(func, x, *args, **kwargs)
    if result is not NotImplemented or set(kwargs) - {"dim", "keepdim", "dtype"}:
        return result
    if not x.is_floating_point():
        return NotImplemented
    shape = x.shape
    dims = _dims(func, x, args, kwargs) or list(range(len(shape)))
    keepdim = args[1] if len(args) > 1 else kwargs.get("keepdim", False)
    rows = once(local(x), x.cut.dim, x.cut)[0]
    # Autocast and `dtype` both have a say in it.
    dtype = func(rows.new_ones(1), dtype=kwargs.get("dtype")).dtype
    total = summed(rows.sum(dims, keepdim, dtype=at_least_fp32(dtype)), x.cut.ranks)
    if name_of(func)[0] == "mean":
        total = total / prod([shape[dim] for dim in dims])
    return total.to(dtype)


@rule("var std")
def _spread(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = _along(func, x, *args, **kwargs)
    is_known = len(args) <= 1 and not set(kwargs) - {"dim", "keepdim", "unbiased", "correction"}
    if result is not NotImplemented or not is_known or (args and isinstance(args[0], bool)):
        return result
    if not x.is_floating_point():
        return NotImplemented
    shape, wide = x.shape, x.to(at_least_fp32(x.dtype))
    dims = _dims(func, x, args, kwargs) or list(range(len(shape)))
    centred = wide - wide.mean(dims, True)
    squares = centred.square().sum(dims, kwargs.get("keepdim", False))
    correction = kwargs.get("correction", kwargs.get("unbiased"))
    count = prod([shape[dim] for dim in dims]) - (1 if correction is None else correction)
    variance = squares / (count if count > 0 else 0)
    if name_of(func)[0] == "var":
        return variance.to(x.dtype)
    is_flat = variance == 0  # where torch's gradient is 0, and the root's is not finite
    return variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(x.dtype)
