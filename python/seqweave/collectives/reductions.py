"""Reductions whose result every rank gets."""

from numbers import Real

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import dispatch
from seqweave.collectives.api import all_gather, all_to_all
from seqweave.collectives.eager import is_differentiated
from seqweave.collectives.moves import arithmetic_dtype
from seqweave.collectives.request import Request, refusal
from seqweave.group import Group, resolve_parallel
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.failures import guard

# Up to here, one gather of all terms is quicker than two collectives that move less.
_GATHERED_BYTES = 1 << 18


def all_reduce(x: Tensor, group: Group, *, op: str = "sum", check: bool = True) -> Tensor:
    """The elementwise "sum", "mean", "max", "min" or "product" of all ranks' tensors.

    The last three follow `amax`, `amin` and `prod` in NaNs and in gradients.
    """
    request = Request("all_reduce", check, op=op)
    peers = resolve_parallel(group)
    if peers is None or op in ("sum", "mean") or not _needs_terms(x, op, peers.size()):
        return dispatch.run(request, x, peers)
    with guard(peers, "all_reduce", check and not torch.compiler.is_compiling()):
        dispatch.settle(request, x, peers)
        return _reduce_terms(x, op, peers, check and is_differentiated(x))


def _needs_terms(x: Tensor, op: str, ranks: int) -> bool:
    """The backends multiply no complex numbers, give no gradient, and lose NaNs in extremes."""
    if not isinstance(x, Tensor):
        return False
    if x.is_complex() or is_differentiated(x):
        return True
    # Looking for NaNs beside the backend's reduction takes a second round, and would stall a GPU.
    return op != "product" and x.is_floating_point() and (not x.is_cpu or _is_small(x, ranks))


def _is_small(x: Tensor, ranks: int) -> bool:
    return x.numel() * x.element_size() * ranks <= _GATHERED_BYTES


def _reduce_terms(x: Tensor, op: str, group: ProcessGroup, check: bool) -> Tensor:
    ranks = group.size()
    ones = [1] * ranks
    if _is_small(x, ranks):
        return _fold(all_gather(x.unsqueeze(0), 0, group, sizes=ones, check=check), op)
    own = _fold(all_to_all(x.reshape(1, -1), 1, 0, group, sizes=ones, check=check), op)
    return all_gather(own, 0, group, sizes=shard_sizes(x.numel(), ranks), check=check).view(x.shape)


def _fold(terms: Tensor, op: str) -> Tensor:
    wide = terms.to(arithmetic_dtype(terms.dtype))
    if op == "product":
        return wide.prod(0, dtype=wide.dtype).to(terms.dtype)
    return (wide.amax(0) if op == "max" else wide.amin(0)).to(terms.dtype)


def global_mean(
    local_sum: Tensor, local_count: Tensor | float, group: Group, *, check: bool = True
) -> Tensor:
    """The ranks' sums over the ranks' counts: the mean over all tokens, however they are spread.

    As every rank's loss, it gives one device's gradients once those are averaged over `group`.
    Where no rank counts anything, it is zero and has a zero gradient.
    """
    peers = resolve_parallel(group)
    if problem := _bad_terms(local_sum, local_count):
        raise refusal("global_mean", problem, peers if check else None)
    # float64 keeps large counts exact, and half-precision sums finite.
    wide = local_sum.to(torch.float64)
    if isinstance(local_count, Tensor):
        count = local_count.to(wide)
        count = count.expand_as(wide) if wide.ndim else count
    else:
        count = torch.full_like(wide, local_count)
    totals = dispatch.run(Request("global_mean", check), torch.stack([wide, count]), peers)
    total, count = totals.unbind()
    mean = total / count.masked_fill(count == 0, torch.inf)
    return mean.to(local_sum.dtype if local_sum.is_floating_point() else torch.get_default_dtype())


def _bad_terms(local_sum: Tensor, local_count: Tensor | float) -> str | None:
    if not isinstance(local_sum, Tensor) or local_sum.is_complex():
        return f"local_sum must be a real tensor, not {local_sum!r}"
    if not isinstance(local_count, Tensor):
        is_number = isinstance(local_count, (int, float, Real))
        return None if is_number else f"local_count must be a number, not {local_count!r}"
    trailing = zip(reversed(local_count.shape), reversed(local_sum.shape), strict=False)
    if local_count.ndim > local_sum.ndim or any(n != 1 and n != m for n, m in trailing):
        return (
            f"local_count of shape {list(local_count.shape)} does not broadcast to "
            f"local_sum's {list(local_sum.shape)}"
        )
    return None
