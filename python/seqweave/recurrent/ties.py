"""Gives all ranks the same backward, whatever part of the inputs each one's tokens have used."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard_this_backward, is_guarded


def tied(x: Tensor, sources: Sequence[Tensor], group: ProcessGroup, check: bool) -> Tensor:
    """`x`, which no one else holds, with a backward that is guarded and goes on to `sources`.

    A source that needs a gradient on one rank must do so on all.
    """
    if not torch.is_grad_enabled():
        return x
    needed = [source for source in sources if source.requires_grad]
    # Then only the recurrence's own parameters can need one, and some runs may not use them.
    if check and not needed:
        anyone_needs = (True,) in agree(group, "scan's gradients", {}, [x.requires_grad])
        needed = [x.new_empty(0).requires_grad_()] if anyone_needs else []
    return _Tie.apply(group, x, *needed) if needed or x.requires_grad else x


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, x: Tensor, *sources: Tensor) -> Tensor:
        ctx.group = group if is_guarded(group) else None
        ctx.forms = [(source.shape, source.dtype) for source in sources]
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group is not None:
            guard_this_backward(ctx.group)
        _ = ctx.saved_tensors  # So a checkpoint reruns the scan up to here, on every rank.
        if not torch.is_grad_enabled():
            return None, grad, *[None] * len(ctx.forms)
        zero = grad[None][:0].sum()  # A second backward then comes this way on every rank too.
        return None, grad, *(zero.to(dtype).expand(shape) for shape, dtype in ctx.forms)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Tensor) -> Tensor:
        return tangent
