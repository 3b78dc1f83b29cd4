"""Sends a request down the eager path, or through the custom ops where something is tracing."""

import torch
from torch import Tensor

from seqweave.collectives import eager, ops
from seqweave.collectives.handle import Handle
from seqweave.collectives.request import Request
from seqweave.compiling import is_watched
from seqweave.group import Group, resolve_parallel


def run(request: Request, x: Tensor, group: Group) -> Tensor:
    if is_watched():
        return ops.run(request, x, resolve_parallel(group))
    return eager.start(request, x, resolve_parallel(group), waits=True)._output


def start(request: Request, x: Tensor, group: Group) -> Handle:
    if is_watched():  # An op cannot leave a transfer running.
        return Handle(ops.run(request, x, resolve_parallel(group)))
    return eager.start(request, x, resolve_parallel(group))


def settle(request: Request, x: Tensor, group: Group) -> None:
    """Check `request`, and move nothing."""
    peers = resolve_parallel(group)
    if not torch.compiler.is_compiling():
        request.settle(x, eager.is_differentiated(x), peers)
    elif (
        (request.check and peers is not None)
        or request.scatter_sizes is not None
        or request.order is not None
    ):
        ops.settle(request, x, peers)
