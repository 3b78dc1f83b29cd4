"""Each collective beside the plain torch.distributed way of getting the same result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import seqweave as sw

# torch 2.13 renamed these two.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Pair:
    ours: Callable[..., Any]  # takes check=
    plain: Callable[[], Any]
    plain_checked: Callable[[], Any] | None = None  # if check=True has more to find out
    has_bulk: bool = True


def pairs(nbytes: int, group: ProcessGroup, device: torch.device) -> dict[str, Pair]:
    """Pairs in which the larger of a rank's input and output has about `nbytes`."""
    rank, ranks = group.rank(), group.size()
    rows = max(1, nbytes // (4 * 2 * ranks * ranks * 16))
    x = torch.rand(2, rows * ranks, ranks, 16, device=device)  # [B, S, H, D]
    flat, own = x.flatten(0, 1), x[:, :rows].contiguous()
    own_flat = own.flatten(0, 1)
    sizes = [rows + (peer == 0) for peer in range(ranks)]
    uneven = x[:, : sizes[rank]].contiguous()
    total, count = x[0, 0, 0, 0].clone(), torch.tensor(3, device=device)
    parameters = {}
    for number, piece in enumerate(x.clone().view(16, -1)):
        parameters[str(number)] = parameter = nn.Parameter(piece)
        parameter.grad = piece

    def gather_async(check: bool) -> Tensor:
        return sw.all_gather_async(own_flat, 0, group, check=check).wait()

    def average_grads(check: bool) -> list[Any]:
        sw.average_grads(parameters, group, check=check)
        return [p.grad for p in parameters.values()]

    return {
        "all_gather": Pair(
            partial(sw.all_gather, own_flat, 0, group), partial(_all_gather, own_flat, 0, group)
        ),
        "all_gather_async": Pair(gather_async, partial(_all_gather, own_flat, 0, group)),
        "all_gather, inner": Pair(
            partial(sw.all_gather, own, 1, group), partial(_all_gather, own, 1, group)
        ),
        "all_gather, uneven": Pair(
            partial(sw.all_gather, uneven, 1, group, sizes=sizes),
            partial(_uneven_gather, uneven, sizes, group),
        ),
        "reduce_scatter": Pair(
            partial(sw.reduce_scatter, flat, 0, group), partial(_reduce_scatter, flat, 0, group)
        ),
        "reduce_scatter, inner": Pair(
            partial(sw.reduce_scatter, x, 1, group), partial(_reduce_scatter, x, 1, group)
        ),
        "all_reduce": Pair(
            partial(sw.all_reduce, x, group), partial(_all_reduce, x, dist.ReduceOp.SUM, group)
        ),
        "all_reduce, max": Pair(
            partial(sw.all_reduce, x, group, op="max"),
            partial(_all_reduce, x, dist.ReduceOp.MAX, group),
        ),
        "all_to_all": Pair(partial(sw.all_to_all, x, 2, 1, group), partial(_all_to_all, x, group)),
        "halo_pad": Pair(partial(sw.halo_pad, x, 1, (1, 1), group), partial(_halo_pad, x, group)),
        "broadcast": Pair(
            partial(sw.broadcast, x, group),
            partial(_broadcast, x, group),
            partial(_broadcast_with_shape, x, group),
        ),
        "average_grads": Pair(average_grads, partial(_average_grads, parameters, group)),
        "global_mean": Pair(
            partial(sw.global_mean, total, count, group),
            partial(_global_mean, total, count, group),
            has_bulk=False,
        ),
        "shard": Pair(
            partial(sw.shard, x, 1, group), lambda: x.tensor_split(ranks, 1)[rank], has_bulk=False
        ),
    }


def gather_borders(x: Tensor, group: ProcessGroup) -> Tensor:
    """What a halo exchange moves when it sends every border to every rank."""
    return _all_gather(torch.cat([x[:, :1], x[:, -1:]], 1), 0, group)


def _all_gather(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    whole = x.new_empty(group.size() * len(x), *x.shape[1:])
    _gather_into(whole, x.contiguous(), group)
    return torch.cat(whole.chunk(group.size()), dim) if dim else whole


def _uneven_gather(x: Tensor, sizes: list[int], group: ProcessGroup) -> Tensor:
    padded = nn.functional.pad(x, (0, 0, 0, 0, 0, max(sizes) - x.shape[1]))
    pieces = _all_gather(padded, 0, group).chunk(group.size())
    return torch.cat([piece[:, :size] for piece, size in zip(pieces, sizes, strict=True)], 1)


def _reduce_scatter(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    terms = torch.cat(x.chunk(group.size(), dim)) if dim else x
    total = x.new_empty(len(terms) // group.size(), *terms.shape[1:])
    _scatter_into(total, terms, group=group)
    return total


def _all_reduce(x: Tensor, op: Any, group: ProcessGroup) -> Tensor:
    result = x.clone()
    dist.all_reduce(result, op, group)
    return result


def _all_to_all(x: Tensor, group: ProcessGroup) -> Tensor:
    send = x.unflatten(2, (group.size(), -1)).movedim(2, 0).contiguous()
    recv = torch.empty_like(send)
    dist.all_to_all_single(recv, send, group=group)
    return recv.movedim(0, 1).flatten(1, 2)


def _halo_pad(x: Tensor, group: ProcessGroup) -> Tensor:
    borders, transfers = [], []
    for peer, edge in (group.rank() - 1, x[:, :1]), (group.rank() + 1, x[:, -1:]):
        borders.append(x.new_zeros(edge.shape))
        if 0 <= peer < group.size():
            transfers.append(dist.P2POp(dist.isend, edge.contiguous(), None, group, 0, peer))
            transfers.append(dist.P2POp(dist.irecv, borders[-1], None, group, 0, peer))
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return torch.cat([borders[0], x, borders[1]], 1)


def _broadcast(x: Tensor, group: ProcessGroup) -> Tensor:
    result = torch.empty_like(x) if group.rank() else x
    dist.broadcast(result, group=group, group_src=0)
    return result


def _broadcast_with_shape(x: Tensor, group: ProcessGroup) -> Tensor:
    described: list[Any] = [(x.shape, x.dtype)]
    dist.broadcast_object_list(described, group=group, group_src=0)
    shape, dtype = described[0]
    result = x.new_empty(shape, dtype=dtype) if group.rank() else x
    dist.broadcast(result, group=group, group_src=0)
    return result


def _average_grads(parameters: dict[str, nn.Parameter], group: ProcessGroup) -> list[Any]:
    grads: list[Any] = [p.grad for p in parameters.values()]
    flat = torch._utils._flatten_dense_tensors(grads)
    dist.all_reduce(flat, group=group)
    flat /= group.size()
    torch._foreach_copy_(grads, torch._utils._unflatten_dense_tensors(flat, grads))
    return grads


def _global_mean(total: Tensor, count: Tensor, group: ProcessGroup) -> Tensor:
    both = torch.stack([total, count.to(total.dtype)])
    dist.all_reduce(both, group=group)
    return both[0] / both[1].clamp(min=1)
