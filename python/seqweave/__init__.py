"""Sequence parallelism for PyTorch: one device's answer, with the exchange behind the attention."""

from seqweave.attention.api import attention, explain
from seqweave.attention.kernels.base import Kernel, KernelOptions, KernelResult
from seqweave.plan.shards import shard_sizes
from seqweave.plan.work import Pipeline

__all__ = [
    "Kernel",
    "KernelOptions",
    "KernelResult",
    "Pipeline",
    "attention",
    "explain",
    "shard_sizes",
]
