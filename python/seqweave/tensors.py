"""Which tensors seqweave can move, and in which dtype it sums them."""

import sys

import torch
from torch import Tensor


def unless_dense(x: object) -> str | None:
    """What `x` is, if it is not a tensor whose elements all lie in this rank's memory."""
    if not isinstance(x, Tensor):
        return type(x).__name__
    if x.is_nested or x.layout is not torch.strided:
        return "a nested tensor" if x.is_nested else f"a {x.layout} tensor"
    if type(x) is Tensor:
        return None
    if isinstance(x, getattr(sys.modules.get("seqweave.sharded.proxy"), "Proxy", ())):
        return "a tensor that parallelize has already split (torch's operators see all of it)"
    # A module that was never imported has made no tensor.
    if isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return "a DTensor (pass its to_local() or full_tensor())"
    return None


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
