"""Running a Move under eager autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup

from seqweave.collectives.handle import Handle
from seqweave.collectives.moves import Move
from seqweave.collectives.request import Request
from seqweave.ranks.agreement import agree, round_number
from seqweave.ranks.failures import guard, guard_this_backward, is_guarded
from seqweave.torch_private import has_dual_level, is_below_autograd

UNCHECKED = -1
GUARDED = -2  # unchecked, but in a model that has agreed


class Pairing(NamedTuple):
    """What a backward pass needs in order to meet the same one on the other ranks."""

    name: str
    group: ProcessGroup | None
    number: int  # among the group's agreements, or one of the two above

    @staticmethod
    def just_settled(request: Request, group: ProcessGroup | None) -> "Pairing":
        if request.check and group is not None:
            return Pairing(request.name, group, round_number(group))
        return Pairing(request.name, group, GUARDED if is_guarded(group) else UNCHECKED)

    @contextmanager
    def backward(self, move: Move, grad: Tensor) -> Iterator[None]:
        """Around a derivative's `move`."""
        if self.group is not None and self.number == GUARDED:
            guard_this_backward(self.group)
        if self.group is None or self.number < 0:
            yield
            return
        fields = {
            "which forward call this is for": self.number,
            "the step": type(move).__name__,
            "dtype": grad.dtype,
            "whether the gradient is itself differentiated": is_differentiated(grad),
        }
        with guard(self.group, f"{self.name} backward"):
            agree(self.group, f"{self.name} backward", fields)
            yield


def is_differentiated(x: Tensor) -> bool:
    """In reverse or in forward mode. `x` may be anything: bad arguments are reported later."""
    if not isinstance(x, Tensor):
        return False
    if x.requires_grad and torch.is_grad_enabled():
        return True
    if not has_dual_level() or is_below_autograd():
        return False
    return forward_ad.unpack_dual(x).tangent is not None


def start(request: Request, x: Tensor, group: ProcessGroup | None, waits: bool = False) -> Handle:
    needs_grad = is_differentiated(x)
    with guard(group, request.name, request.check):
        lengths = request.settle(x, needs_grad, group)
        move = request.move(x.shape, lengths, group)
        if needs_grad:
            handle = _recorded(move, x, Pairing.just_settled(request, group))
        else:
            handle = move.start(x.detach() if x.requires_grad else x, group)
        if waits:
            handle._finish()
    return handle


def _recorded(move: Move, x: Tensor, call: Pairing) -> Handle:
    # The node is made now, not in wait(): backward then runs in the reverse order of the starts,
    # which all ranks share even if they wait in different orders.
    handle = move.start(x.detach(), call.group)
    handle._output = _Collective.apply(x, handle, move, call)
    return handle


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, handle: Handle, move: Move, call: Pairing) -> Tensor:
        ctx.move, ctx.call = move, call
        return handle._output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _derivative(ctx.move.adjoint(), grad, ctx.call), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        # The adjoint's adjoint is the move without its constant.
        return _derivative(ctx.move.adjoint().adjoint(), tangent, ctx.call)


def _derivative(move: Move, x: Tensor, call: Pairing) -> Tensor:
    with call.backward(move, x):
        handle = _recorded(move, x, call) if is_differentiated(x) else move.start(x, call.group)
        return handle._finish()
