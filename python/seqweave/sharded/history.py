"""Autograd for proxies.

Rules run on rows, which so get a graph of their own that costs backward no Python. Gradients in it
follow DDP's rule: they are right as the mean over ranks, with zeros for the rows of others.

Other code, such as a Function or a hook, must get one process's gradient instead. So a proxy's
own node converts on the way into that graph, and rows that come from any other node convert on
the way out. A plain tensor's gradient is averaged where it meets split rows, unless it is a weight.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from seqweave.ranks.failures import guard_this_backward, is_guarded
from seqweave.sharded import runs
from seqweave.sharded.proxy import Form, Proxy, Sharded, dense_form, in_order, memory_order, wrapped
from seqweave.sharded.ranks import Cut, SequenceGroup, averaged, joined, own, way_out
from seqweave.sharded.runs import EVERY
from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    gradient_hooks,
    is_compiled_node,
    is_parameter,
    is_tracing,
)

fresh_from_graphs: list[weakref.ref[Proxy]] = []  # outputs of a compiled graph, until `tie_outputs`


def local(x: Tensor) -> Tensor:
    """This rank's rows of a proxy, as a plain tensor."""
    if not isinstance(x, Proxy):
        return x
    with DisableTorchFunctionSubclass():
        if x.doubt is not None:
            x.doubt.settle(x)
        if x.origin is not None:
            x.origin.refresh(x)
        if not x.requires_grad:
            if x.rows.requires_grad:
                x.rows, x.link = x.rows.detach(), None
            return x.rows
        if not torch.is_grad_enabled() or (x.link is not None and x.link is x.grad_fn):
            return x.rows
        tie_outputs()
        rows: Tensor = _Open.apply(x)
        if x.grad_fn is not None:  # A leaf and its rows would keep each other alive.
            x.rows, x.link = rows, x.grad_fn
        return rows


def gathered(x: Tensor) -> Tensor:
    """All of a proxy, as a plain tensor."""
    if isinstance(x, Sharded):
        return joined(local(x), x.cut)
    return local(x)


def linked(x: Proxy) -> Proxy:
    """Gives a new proxy the history of its rows."""
    if x.rows.requires_grad and torch.is_grad_enabled():
        with DisableTorchFunctionSubclass():
            x.link = _Link.apply(None, x.rows, [x]).grad_fn
        if x.form.cut is None:
            way_out(x.rows, x.form.ranks)
    return x


def relink(x: Proxy) -> None:
    """After a write to its rows."""
    with DisableTorchFunctionSubclass():
        x.link = _Link.apply(x, x.rows, [x]).grad_fn


def has_own_node(x: Proxy) -> bool:
    """Whether all of its gradient passes through its rows, and not all through its node."""
    with DisableTorchFunctionSubclass():
        return isinstance(x.link, LINK_NODE) and x.link is x.grad_fn


def dense(rows: Tensor, cut: Cut, like: Tensor | None = None) -> Proxy:
    """A new tensor, of which this rank has `rows`."""
    x = wrapped(rows, dense_form(rows, cut, like))
    with DisableTorchFunctionSubclass():
        x.rows = in_order(rows, memory_order(x))
    return linked(x)


def shared(x: Tensor, ranks: SequenceGroup, cut: Cut | None = None) -> Tensor:
    """A plain tensor, or its own rows under `cut`, as an operand beside split rows."""
    if x.requires_grad and torch.is_grad_enabled() and not _is_weight(x):
        return _Shared.apply(x, ranks, cut)
    return x if cut is None else own(x, cut.dim, cut.runs, ranks.rank)


def _is_weight(x: Tensor) -> bool:
    """Whether it is a parameter, or one operator of torch's has made it from one, as by a cast.

    A longer way may have a hook on it, which nothing shows.
    """
    node: Any = x.grad_fn
    if node is None or gradient_hooks(x):
        return is_parameter(x)
    if isinstance(node, BackwardCFunction) or len(node.next_functions) != 1:
        return False
    return is_parameter(getattr(node.next_functions[0][0], "variable", None))


def true_gradient(rows: Tensor, form: Form) -> Tensor:
    """One process's, from that of a proxy's rows."""
    if form.cut is None:
        return averaged(rows, form.ranks)
    return dense(_settled(rows, form.cut), form.cut)


def rows_gradient(gradient: Tensor, form: Form) -> Tensor:
    """The other way."""
    cut = form.cut
    if cut is None:
        return gathered(gradient)
    size = cut.ranks.size
    return _by_run(rows_of(gradient, cut), cut, lambda rows: rows * size, lambda rows: rows)


def rows_of(x: Tensor, cut: Cut) -> Tensor:
    if isinstance(x, Sharded) and x.cut.dim == cut.dim and runs.are_equal(x.cut.runs, cut.runs):
        return local(x)
    return own(gathered(x), cut.dim, cut.runs, cut.ranks.rank)


def _settled(rows: Tensor, cut: Cut) -> Tensor:
    ranks = cut.ranks
    share = 1 / ranks.size
    return _by_run(rows, cut, lambda own: own * share, lambda every: averaged(every, ranks))


def _by_run(
    rows: Tensor, cut: Cut, own: Callable[[Tensor], Tensor], every: Callable[[Tensor], Tensor]
) -> Tensor:
    if not runs.has_copies(cut.runs):
        return own(rows)
    held = runs.stored(cut.runs, cut.ranks.rank)
    pieces = zip(rows.split_with_sizes([length for length, _ in held], cut.dim), held, strict=True)
    return torch.cat([(every if owner == EVERY else own)(x) for x, (_, owner) in pieces], cut.dim)


def _remember_guard(ctx: Any, ranks: SequenceGroup) -> None:
    ctx.guarded = ranks.group if is_guarded(ranks.group) and not is_tracing() else None


def _guard(ctx: Any) -> None:
    if ctx.guarded is not None:
        guard_this_backward(ctx.guarded)


class _Link(Function):
    """A proxy's own node. It runs only if something other than a rule has used the proxy."""

    @staticmethod
    def forward(ctx: Any, written: Proxy | None, rows: Tensor, result: list[Proxy]) -> Proxy:
        ctx.form = result[0].form
        ctx.set_materialize_grads(False)
        ctx.is_in_view = written is not None and written._base is not None
        if written is not None:
            ctx.mark_dirty(written)
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        ctx.form.ranks.before_backward()
        # Given None for the view, torch would drop the gradient of the rest of its base.
        overwritten = torch.zeros_like(gradient) if ctx.is_in_view else None
        return overwritten, rows_gradient(gradient, ctx.form), None


LINK_NODE: Any = _Link._backward_cls


class _Open(Function):
    @staticmethod
    def forward(ctx: Any, x: Proxy) -> Tensor:
        ctx.form = x.form
        _remember_guard(ctx, x.form.ranks)
        return x.rows.detach()

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> Tensor:
        _guard(ctx)
        ctx.form.ranks.before_backward()
        return true_gradient(rows, ctx.form)


class _Shared(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: SequenceGroup, cut: Cut | None) -> Tensor:
        ctx.ranks, ctx.cut = ranks, cut
        _remember_guard(ctx, ranks)
        # Not a view, which no one could write to.
        return (x if cut is None else own(x, cut.dim, cut.runs, ranks.rank)).detach()

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor | None, ...]:
        _guard(ctx)
        if ctx.cut is None:
            return averaged(rows, ctx.ranks), None, None
        return joined(_settled(rows, ctx.cut), ctx.cut), None, None


def tie_outputs() -> None:
    """A compiled backward takes only proxies that are cut as its outputs, even for unused ones."""
    if not fresh_from_graphs or not torch.is_grad_enabled():
        return
    nodes: dict[Any, list[Proxy]] = {}
    with DisableTorchFunctionSubclass():
        while fresh_from_graphs:
            x = fresh_from_graphs.pop()()
            if x is not None and is_compiled_node(x.grad_fn) and x._base is None:
                nodes.setdefault(x.grad_fn, []).append(x)
        for outputs in nodes.values():
            _Tie.apply(*outputs)


class _Tie(Function):
    @staticmethod
    def forward(ctx: Any, *outputs: Proxy) -> tuple[Proxy, ...]:
        ctx.kinds = [(x.form, x.rows.shape, x.dtype, x.device) for x in outputs]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, ...]:
        results = []
        for gradient, (form, shape, dtype, device) in zip(gradients, ctx.kinds, strict=True):
            if gradient is None:
                gradient = wrapped(torch.zeros(shape, dtype=dtype, device=device), form)
            results.append(cut_like(gradient, form.cut, form.ranks))
        return tuple(results)


def cut_like(x: Tensor, cut: Cut | None, ranks: SequenceGroup) -> Proxy:
    """The same values in a new proxy."""
    if cut is not None:
        return dense(rows_of(x, cut), cut)
    rows = gathered(x).contiguous()
    return linked(wrapped(rows, Form(rows.shape, rows.stride(), 0, None, ranks)))
