"""Rules for losses, and for what picks a row's own entries. Only a sum crosses the ranks."""

import inspect
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.names import name_of
from seqweave.sharded.pointwise import on_rows, pointwise
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.recipes import discard, step
from seqweave.sharded.tensor import fitted, local, operand, placed, rule
from seqweave.tensors import at_least_fp32


def _options(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """All arguments by name. None for one of aten's functions, or in the deprecated words."""
    if not inspect.isfunction(func):
        return None
    discard()
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    reductions = "none", "sum", "mean", *["batchmean"] * (func.__name__ == "kl_div")
    is_usual = given.get("size_average") is None and given.get("reduce") is None
    return given if is_usual and given["reduction"] in reductions else None


def _reduced(losses: Any, reduction: str, count: Any) -> Any:
    if losses is NotImplemented or reduction == "none":
        return losses
    total = losses.sum(dtype=at_least_fp32(losses.dtype))
    return (total if reduction == "sum" else total / count).to(losses.dtype)


@rule("cross_entropy nll_loss")
def _of_classes(func: Any, *args: Any, **kwargs: Any) -> Any:
    if (given := _options(func, args, kwargs)) is None:
        return NotImplemented
    x, target, reduction = given.pop("input"), given.pop("target"), given.pop("reduction")
    if not isinstance(x, Sharded) or x.ndim < 2 or x.cut.dim == 1:
        return NotImplemented
    cut, dim, is_soft = x.cut, max(0, x.cut.dim - 1), target.is_floating_point()
    if target.shape != (x.shape if is_soft else x.shape[:1] + x.shape[2:]):
        return NotImplemented
    weight = given["weight"] = operand(given["weight"], cut.ranks)
    own = fitted(target, cut.dim if is_soft else dim, cut)
    losses = placed(func(local(x), own, reduction="none", **given), cut, dim)
    count: Any = losses.numel()
    if reduction == "mean" and not is_soft:
        is_counted = own.long() != given["ignore_index"]
        shares = is_counted if weight is None else weight[own.long() * is_counted] * is_counted
        count = placed(shares.to(at_least_fp32(losses.dtype)), cut, dim).sum()
    return _reduced(losses, reduction, count)


@rule("mse_loss l1_loss smooth_l1_loss huber_loss kl_div")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _of_elements(func: Any, *args: Any, **kwargs: Any) -> Any:
    if (given := _options(func, args, kwargs)) is None:
        return NotImplemented
    x, target, reduction = given.pop("input"), given.pop("target"), given.pop("reduction")
    is_weighed = given.get("weight") is not None and "binary" not in name_of(func)[0]
    if x.shape != target.shape or is_weighed:
        return NotImplemented
    losses = pointwise(func, x, target, reduction="none", **given)
    return _reduced(losses, reduction, x.shape[0] if reduction == "batchmean" else x.numel())


@rule("gather")
def _gather(func: Any, x: Any, dim: int, index: Tensor) -> Any:
    if not isinstance(x, Sharded) or index.ndim != x.ndim or dim % x.ndim == x.cut.dim:
        return NotImplemented
    if index.shape[x.cut.dim] != x.shape[x.cut.dim]:
        return NotImplemented
    return placed(step(torch.gather, local(x), dim, fitted(index, x.cut.dim, x.cut)), x.cut)


@rule("embedding")
def _embedding(func: Any, x: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The other options look at all of a batch's indices."""
    is_by_batch = any(map(kwargs.get, ("max_norm", "scale_grad_by_freq", "sparse")))
    if args or is_by_batch or not inspect.isfunction(func):
        return NotImplemented
    return on_rows(func, x, 0, (weight,), kwargs)
