"""Differentiable collectives. Each backward is the true adjoint, and is itself differentiable."""

from seqweave.collectives.api import (
    all_gather,
    all_gather_async,
    all_to_all,
    all_to_all_async,
    halo_pad,
    reduce_scatter,
    reduce_scatter_async,
    shard,
)
from seqweave.collectives.broadcasting import broadcast
from seqweave.collectives.gradients import average_grads, sum_grads
from seqweave.collectives.handle import Handle
from seqweave.collectives.reductions import all_reduce, global_mean

__all__ = [
    "Handle",
    "all_gather",
    "all_gather_async",
    "all_reduce",
    "all_to_all",
    "all_to_all_async",
    "average_grads",
    "broadcast",
    "global_mean",
    "halo_pad",
    "reduce_scatter",
    "reduce_scatter_async",
    "shard",
    "sum_grads",
]
