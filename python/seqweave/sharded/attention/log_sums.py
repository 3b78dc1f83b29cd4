"""A log-sum-exp that is computed, on gathered tensors, only if the model reads it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.sharded.history import linked, local, rows_of
from seqweave.sharded.proxy import Proxy
from seqweave.sharded.tensor import placed
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import is_fake_at_rest, torch_function_again


def on_demand(like: Any, compute: Callable[[], Tensor]) -> Tensor:
    rows = _Unknown.apply(local(like))
    result: Any = placed(rows, like.cut)
    result.doubt = _Demand(compute, torch.is_grad_enabled())
    return result


class _Demand(NamedTuple):
    """It takes the place of a Doubt."""

    compute: Callable[[], Tensor]
    trains: bool

    def settle(self, x: Proxy) -> None:
        if is_fake_at_rest(x.rows):
            return
        x.doubt = None
        assert x.form.cut is not None
        with torch.set_grad_enabled(self.trains), torch_function_again():
            x.rows = rows_of(self.compute(), x.form.cut).to(x.dtype).contiguous()
            linked(x)


class _Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return like.new_empty(like.shape, dtype=at_least_fp32(like.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> None:
        if grad is not None:
            raise ValueError(
                "attention's log-sum-exp went straight into a Function, which seqweave cannot "
                "follow. Pass a clone"
            )
