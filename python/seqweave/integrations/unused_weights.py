"""Under FSDP2, a weight that one rank's tokens leave unused, such as an idle expert's.

FSDP2 reduces the gradients that a rank has, so ranks with different ones would add up unrelated
weights. Here all ranks give zeros for those that they lack. At the end of the backward, a weight
that no rank used has no gradient again, as in one process.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from seqweave.torch_private import (
    after_backward,
    fsdp_accumulated,
    fsdp_owner,
    fsdp_units,
    fsdp_unsharded,
    in_backward,
    uncompiled,
)

SetAttribute = Callable[[object, str, object], None]


class UnusedWeights:
    def __init__(self) -> None:
        # By FSDP's record of a weight that had no gradient: whether this rank has since given one.
        self._is_used: dict[Any, bool] = {}

    def cover(self, modules: list[nn.Module], set_attribute: SetAttribute) -> None:
        """Before a forward. FSDP's units may come at any time, and may begin outside the model."""
        units = [unit for unit in fsdp_units() if "post_backward" not in vars(unit)]
        own = set(modules if units else ())
        for unit in units:
            if not own.isdisjoint(map(fsdp_owner, unit.fsdp_params)):
                set_attribute(unit, "post_backward", partial(self._reduce, unit))

    @uncompiled
    def _reduce(self, unit: Any, *args: Any) -> None:
        # With torch's own option, the user has asked for zeros.
        fills = unit.reduce_grads and not getattr(unit, "reduce_scatter_unused_params", False)
        if fills:
            self._fill([weight for weight in unit.fsdp_params if _trains(weight)])
        type(unit).post_backward(unit, *args)
        if not (fills and unit.all_reduce_grads):
            return
        if in_backward():
            after_backward(self._drop_zeros)
        else:  # A pipeline schedule reduces when it chooses.
            self._drop_zeros()

    def _fill(self, weights: list[Any]) -> None:
        accumulates = any(fsdp_accumulated(weight) is not None for weight in weights)
        for weight in weights:
            whole, is_new = fsdp_unsharded(weight), fsdp_accumulated(weight) is None
            is_used = whole.grad is not None or not is_new
            if weight.sharded_param.grad is None or weight in self._is_used:
                self._is_used[weight] = is_used or self._is_used.get(weight, False)
            if not is_used:
                whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype or whole.dtype)
            if accumulates and is_new:  # FSDP wants one dtype, and has widened the earlier ones.
                weight.to_accumulated_grad_if_needed()

    def _drop_zeros(self) -> None:
        by_mesh: dict[Any, dict[nn.Parameter, bool]] = defaultdict(dict)
        for weight, is_used in self._is_used.items():
            by_mesh[weight.mesh_info.mesh][weight.sharded_param] = is_used
        self._is_used = {}
        for mesh, own in by_mesh.items():
            # A rank that used them all, as in any dense model, never waits for its device.
            counts = torch.ones(len(own), dtype=torch.int32, device=mesh.device_type)
            if not all(own.values()):
                counts.copy_(torch.tensor(list(own.values()), device="cpu"))
            for group in mesh.get_all_groups():
                dist.all_reduce(counts, group=group)
            if not all(own.values()):
                for parameter, count in zip(own, counts.tolist(), strict=True):
                    if not count:
                        parameter.grad = None


def _trains(weight: Any) -> bool:
    whole = fsdp_unsharded(weight)
    return whole is not None and whole.requires_grad
