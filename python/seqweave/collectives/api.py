"""The collectives that cut and join tensors.

All take `check`: compare the ranks' arguments first, and raise the same ValueError on every rank
if they are bad. Without it, the ranks' lengths come from `sizes`, or are taken as equal. An
`Order` gives them itself.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqweave.collectives import dispatch
from seqweave.collectives.handle import Handle
from seqweave.collectives.request import Request, place_in
from seqweave.group import Group, resolve
from seqweave.plan.orders import ZIGZAG, OrderChoice, fits, pieces_of

Lengths = Sequence[int] | None


def shard(
    x: Tensor,
    dim: int,
    group: Group,
    *,
    multiple_of: int = 1,
    order: OrderChoice = None,
    sizes: Lengths = None,
    check: bool = True,
) -> Tensor:
    """This rank's piece, as a view, of a tensor that every rank holds.

    It is cut as `shard_sizes` says, or else into `sizes`. No data moves between ranks. With
    `order`, "zigzag" or an Order, it is a copy of this rank's pieces, end to end.
    """
    request = Request("shard", check, None, None, dim, sizes, multiple_of, order=order)
    dispatch.settle(request, x, group)
    rank, ranks = place_in(resolve(group))
    if order is None or ranks == 1:
        pieces = request.cut(x.shape[dim], ranks)
        return x.narrow(dim, sum(pieces[:rank]), pieces[rank])
    if torch.compiler.is_compiling() and not fits(order, x.shape[dim], ranks):
        order = ZIGZAG  # Tracing must get through, for the graph to raise on every rank.
    lengths, owners = pieces_of(order, x.shape[dim], ranks)
    runs = zip(x.split_with_sizes(lengths, dim) if lengths else (), owners, strict=True)
    return torch.cat([run for run, owner in runs if owner == rank] or [x.narrow(dim, 0, 0)], dim)


def all_gather(
    x: Tensor,
    dim: int,
    group: Group,
    *,
    order: OrderChoice = None,
    sizes: Lengths = None,
    check: bool = True,
) -> Tensor:
    """All ranks' tensors, joined along `dim`, where their lengths `sizes` may differ.

    With the `order` that they were cut in, the pieces go back to their places in the sequence.
    """
    return dispatch.run(Request("all_gather", check, dim, sizes, order=order), x, group)


def all_gather_async(
    x: Tensor,
    dim: int,
    group: Group,
    *,
    order: OrderChoice = None,
    sizes: Lengths = None,
    check: bool = True,
) -> Handle:
    """Start `all_gather`. With `check=False`, this does not wait for any other rank."""
    return dispatch.start(Request("all_gather", check, dim, sizes, order=order), x, group)


def reduce_scatter(
    x: Tensor, dim: int, group: Group, *, scatter_sizes: Lengths = None, check: bool = True
) -> Tensor:
    """This rank's piece along `dim` of the sum of all ranks' tensors.

    It is cut as `tensor_split` cuts, or else into `scatter_sizes`.
    """
    return dispatch.run(Request("reduce_scatter", check, None, None, dim, scatter_sizes), x, group)


def reduce_scatter_async(
    x: Tensor, dim: int, group: Group, *, scatter_sizes: Lengths = None, check: bool = True
) -> Handle:
    """Start `reduce_scatter`. With `check=False`, this does not wait for any other rank."""
    request = Request("reduce_scatter", check, None, None, dim, scatter_sizes)
    return dispatch.start(request, x, group)


def all_to_all(
    x: Tensor,
    scatter_dim: int,
    gather_dim: int,
    group: Group,
    *,
    sizes: Lengths = None,
    scatter_sizes: Lengths = None,
    check: bool = True,
) -> Tensor:
    """Cut `x` along `scatter_dim`, send rank r piece r, and join what arrives along `gather_dim`.

    `sizes` are the ranks' lengths along `gather_dim`. Pieces are cut as `tensor_split` cuts, or
    else into `scatter_sizes`.
    """
    request = Request("all_to_all", check, gather_dim, sizes, scatter_dim, scatter_sizes)
    return dispatch.run(request, x, group)


def all_to_all_async(
    x: Tensor,
    scatter_dim: int,
    gather_dim: int,
    group: Group,
    *,
    sizes: Lengths = None,
    scatter_sizes: Lengths = None,
    check: bool = True,
) -> Handle:
    """Start `all_to_all`. With `check=False`, this does not wait for any other rank."""
    request = Request("all_to_all", check, gather_dim, sizes, scatter_dim, scatter_sizes)
    return dispatch.start(request, x, group)


def halo_pad(
    x: Tensor,
    dim: int,
    padding: Sequence[int],
    group: Group,
    *,
    mode: str = "constant",
    value: float = 0,
    sizes: Lengths = None,
    check: bool = True,
) -> Tensor:
    """This rank's shard with `padding` = (before, after) more rows along `dim`.

    They are the other ranks' rows, and past the ends of the whole tensor what `F.pad` gives for
    `mode` and `value`. A channels-last input gives a channels-last output.
    """
    request = Request("halo_pad", check, dim, sizes, padding=padding, mode=mode, value=value)
    return dispatch.run(request, x, group)
