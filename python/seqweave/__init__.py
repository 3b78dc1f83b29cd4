"""Sequence parallelism for PyTorch: one device's answer, with the exchange behind the attention."""

from seqweave import recurrent
from seqweave.attention.api import attention, explain
from seqweave.attention.kernels.base import Kernel, KernelOptions, KernelResult
from seqweave.attention.norm_rope import NormRope
from seqweave.collectives import (
    Handle,
    all_gather,
    all_gather_async,
    all_reduce,
    all_to_all,
    all_to_all_async,
    average_grads,
    broadcast,
    global_mean,
    halo_pad,
    reduce_scatter,
    reduce_scatter_async,
    shard,
)
from seqweave.integrations.api import parallelize, unparallelize
from seqweave.integrations.general.report import report
from seqweave.plan.blocks import MaskBlock
from seqweave.plan.orders import Order, balanced_order
from seqweave.plan.problem import Pipeline
from seqweave.plan.rows import shard_sizes
from seqweave.randomness import rank_randomness
from seqweave.ranks.errors import GroupLostError, PeerError
from seqweave.ranks.failures import fail_together
from seqweave.recurrent import scan
from seqweave.sharded import split_by_heads, whole

__version__ = "0.2.0.dev0"

__all__ = [
    "GroupLostError",
    "Handle",
    "Kernel",
    "KernelOptions",
    "KernelResult",
    "MaskBlock",
    "NormRope",
    "Order",
    "PeerError",
    "Pipeline",
    "all_gather",
    "all_gather_async",
    "all_reduce",
    "all_to_all",
    "all_to_all_async",
    "attention",
    "average_grads",
    "balanced_order",
    "broadcast",
    "explain",
    "fail_together",
    "global_mean",
    "halo_pad",
    "parallelize",
    "rank_randomness",
    "recurrent",
    "reduce_scatter",
    "reduce_scatter_async",
    "report",
    "scan",
    "shard",
    "shard_sizes",
    "split_by_heads",
    "unparallelize",
    "whole",
]
