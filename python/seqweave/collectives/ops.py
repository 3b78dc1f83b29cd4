"""The collectives as opaque custom ops, for `torch.compile` and selective checkpointing.

`seqweave::collective` returns a ticket beside its output: the number of its agreement and the
ranks' lengths, which a traced backward cannot know otherwise.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave import compiling
from seqweave.collectives.buffers import Shape, resized
from seqweave.collectives.eager import Pairing
from seqweave.collectives.moves import Move
from seqweave.collectives.request import Request, place_in
from seqweave.plan.orders import Order
from seqweave.ranks.failures import guard

_FIELDS = tuple(field.name for field in fields(Request) if field.name != "order")
_REQUEST = (
    "str? group, str name, bool check, int? dim, SymInt[]? sizes, int? scatter_dim, "
    "SymInt[]? scatter_sizes, SymInt multiple_of, str op, SymInt[] padding, str mode, "
    "Scalar value, int src, str? order_name, SymInt[]? order_lengths, SymInt[]? order_owners"
)


def run(request: Request, x: Tensor, group: ProcessGroup | None) -> Tensor:
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    output: Tensor = torch.ops.seqweave.collective.default(x, needs_grad, *_flat(request, group))[0]
    return output


def settle(request: Request, x: Tensor, group: ProcessGroup | None) -> None:
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    torch.ops.seqweave.agree.default(x.detach(), needs_grad, *_flat(request, group))


def _flat(request: Request, group: ProcessGroup | None) -> list[Any]:
    values = [compiling.group_name(group), *[getattr(request, name) for name in _FIELDS]]
    order = request.order
    if isinstance(order, Order):
        return [*values, None, order.lengths, order.owners]
    # The op refuses a bad name, on all ranks.
    name = order if order is None or isinstance(order, str) else "another type"
    return [*values, name, None, None]


def _unflat(group: str | None, *flat: Any) -> tuple[Request, ProcessGroup | None]:
    *values, name, lengths, owners = flat
    request = Request(*values)
    request.order = name if lengths is None else Order(lengths, owners)
    return request, compiling.named_group(group)


def _unflat_traced(*flat: Any) -> tuple[Request, ProcessGroup | None, Sequence[int] | None]:
    """With an Order's lengths apart: making the Order would tie the graph to their values."""
    return *_unflat(*flat[:-2], None, None), flat[-2]


def _op(name: str, arguments: str, results: str) -> Any:
    return compiling.communicating_op(name, f"({arguments}, {_REQUEST}) -> {results}")


@_op("agree", "Tensor x, bool needs_grad", "Tensor")
def _agree(x: Tensor, needs_grad: bool, *flat: Any) -> Tensor:
    request, group = _unflat(*flat)
    request.settle(x, needs_grad, group)
    return x.new_empty(0)


@_agree.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    compiling.keep_order()
    return x.new_empty(0)


@_op("collective", "Tensor x, bool needs_grad", "(Tensor, Tensor)")
def _forward(x: Tensor, needs_grad: bool, *flat: Any) -> tuple[Tensor, Tensor]:
    request, group = _unflat(*flat)
    with guard(group, request.name, request.check):
        lengths = request.settle(x, needs_grad, group)
        ticket = torch.tensor([Pairing.just_settled(request, group).number, *lengths], device="cpu")
        # An op's output must not be its input, as a broadcast's would be on the source.
        x = x.detach().clone() if request.name == "broadcast" else x.detach()
        return request.move(x.shape, lengths, group).start(x, group)._finish(), ticket


@_forward.register_fake
def _(x: Tensor, needs_grad: bool, *flat: Any) -> tuple[Tensor, Tensor]:
    compiling.keep_order()
    request, group, pieces = _unflat_traced(*flat)
    move = _traced_move(request, x.shape, group)
    lengths = request.assumed_lengths(x.shape, place_in(group)[1])
    ticket = x.new_empty(1 + len(lengths), dtype=torch.int64, device="cpu")
    joins = request.name in ("all_gather", "all_to_all") and group is not None
    if joins and pieces is not None:
        return x.new_empty(resized(x.shape, request.dim, sum(pieces))), ticket
    if joins and request.check and request.sizes is None and compiling.has_symbols(x):
        (total,) = compiling.run_time_sizes(x, 1)
        return x.new_empty(resized(move.output_shape(x.shape), request.dim, total)), ticket
    return move.empty_output(x), ticket


@_op("collective_backward", "Tensor grad, Tensor ticket, SymInt[] shape, bool adjoint", "Tensor")
def _backward(grad: Tensor, ticket: Tensor, shape: Shape, adjoint: bool, *flat: Any) -> Tensor:
    """The adjoint of the call on an input of `shape`, or else the adjoint of that."""
    request, group = _unflat(*flat)
    number, *lengths = ticket.tolist()
    move = _derivative(_wrapped(request, shape).move(shape, tuple(lengths), group), adjoint)
    with Pairing(request.name, group, number).backward(move, grad):
        return move.start(grad.detach(), group)._finish()


@_backward.register_fake
def _(grad: Tensor, ticket: Tensor, shape: Shape, adjoint: bool, *flat: Any) -> Tensor:
    request, group, _ = _unflat_traced(*flat)
    return _derivative(_traced_move(request, shape, group), adjoint).empty_output(grad)


def _derivative(move: Move, adjoint: bool) -> Move:
    return move.adjoint() if adjoint else move.adjoint().adjoint()


def _traced_move(request: Request, shape: Shape, group: ProcessGroup | None) -> Move:
    """Right in its shapes, but for a joined length that only the header will give."""
    lengths = _wrapped(request, shape).assumed_lengths(shape, place_in(group)[1])
    return request.move(shape, lengths, group)


def _wrapped(request: Request, shape: Shape) -> Request:
    """Count dimensions from the front, with no checks: those are the real op's, on all ranks."""
    if request.dim is not None:
        request.dim %= len(shape)
    if request.scatter_dim is not None:
        request.scatter_dim %= len(shape)
    return request


def _remember_call(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    x, _, *flat = inputs
    ctx.arguments = list(x.shape), True, *flat
    ctx.save_for_backward(output[1])


def _remember_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, ticket, shape, adjoint, *flat = inputs
    ctx.arguments = shape, not adjoint, *flat
    ctx.save_for_backward(ticket)


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    others = [None] * (len(ctx.needs_input_grad) - 1)
    return _backward(grad, *ctx.saved_tensors, *ctx.arguments), *others


_forward.register_autograd(_differentiate, setup_context=_remember_call)
_backward.register_autograd(_differentiate, setup_context=_remember_backward)
