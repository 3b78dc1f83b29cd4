"""Rules for a model's own dealings with autograd: hooks, and calls of the engine.

The engine inherits this thread's state, and a checkpoint's rerun needs `__torch_function__`. So
these hand it plain tensors and edges, where other rules would switch that off.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from seqweave.sharded.fallback import natively
from seqweave.sharded.history import (
    LINK_NODE,
    gathered,
    has_own_node,
    local,
    rows_gradient,
    tie_outputs,
    true_gradient,
)
from seqweave.sharded.proxy import Form, Proxy
from seqweave.sharded.ranks import way_out
from seqweave.sharded.tensor import rule
from seqweave.torch_private import is_tracing, writes_to

Hook = Callable[[Any], Any]


def _on_rows(hook: Hook, form: Form, rows: Tensor | None) -> Tensor | None:
    if rows is None:
        return None
    gradient = true_gradient(rows, form)
    version = writes_to(gradient)
    result = hook(gradient)
    if result is None and writes_to(gradient) == version:
        return None
    return rows_gradient(gradient if result is None else result, form)


@rule("register_hook")
def _register_hook(func: Any, x: Proxy, hook: Hook) -> Any:
    if x.origin is not None:
        local(x)
    if has_own_node(x):
        return x.rows.register_hook(partial(_on_rows, hook, x.form))
    return natively(func, x, hook)


def _register_prehook(node: Any, hook: Hook) -> Any:
    """Most of a proxy's gradient goes past its own node, and all of it through the next."""
    if is_tracing():  # The compiler marks every node so.
        return BackwardCFunction.register_prehook(node, hook)
    after, index = node.next_functions[-1]

    def on_one(gradient: Tensor) -> Tensor | None:
        results = hook((gradient,))
        return None if results is None else results[0]

    def on_all(gradients: tuple[Tensor | None, ...]) -> Any:
        result = _on_rows(on_one, form, gradients[index])
        return None if result is None else (*gradients[:index], result, *gradients[index + 1 :])

    form = node.form
    return after.register_prehook(on_all)


def _refuse_node_hook(node: Any, hook: Any) -> Any:
    if is_tracing():
        return BackwardCFunction.register_hook(node, hook)
    raise ValueError(
        "a split tensor's grad_fn is not its operator's, so a hook on it is something seqweave "
        "cannot follow. Use register_hook on the tensor, or register_full_backward_hook"
    )


LINK_NODE.register_prehook, LINK_NODE.register_hook = _register_prehook, _refuse_node_hook


@rule("retain_grad")
def _retain_grad(func: Any, x: Proxy) -> None:
    natively(func, x)
    if has_own_node(x) and "is_retaining" not in vars(x):
        vars(x)["is_retaining"] = True
        x.register_hook(partial(_retain, weakref.ref(x)))


def _retain(owner: "weakref.ref[Proxy]", gradient: Tensor) -> None:
    if (x := owner()) is not None:
        x.retained = gradient if x.retained is None else x.retained + gradient


rule("retains_grad")(natively)


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) else [x]


def _roots(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    outputs = _listed(outputs)
    given = [None] * len(outputs) if gradients is None else _listed(gradients)
    roots: list[Tensor] = []
    starts: list[Tensor | None] = []
    with torch.enable_grad():
        tie_outputs()
        for x, gradient in zip(outputs, given, strict=True):
            if isinstance(x, Proxy) and gradient is not None:
                roots.append(way_out(local(x), x.form.ranks))
                starts.append(rows_gradient(gradient, x.form))
            else:
                roots.append(gathered(x))
                starts.append(gradient if gradient is None else gathered(gradient))
    return roots, starts


def _target(x: Any) -> Any:
    if not isinstance(x, Proxy):
        return x
    return x.rows if has_own_node(x) else natively(get_gradient_edge, x)


@rule("backward")
def _backward(func: Any, outputs: Any, inputs: Any = None, **options: Any) -> Any:
    gradients = options.pop("grad_tensors", options.pop("gradient", None))
    for x in () if inputs is None else _listed(inputs):
        x.retain_grad() if isinstance(x, Proxy) else None
    targets = None if inputs is None else list(map(_target, _listed(inputs)))
    return torch.autograd.backward(*_roots(outputs, gradients), inputs=targets, **options)


@rule("grad")
def _grad(func: Any, outputs: Any, inputs: Any = None, **options: Any) -> Any:
    if inputs is None:  # The attribute.
        return natively(func, outputs) if outputs.retained is None else outputs.retained
    wants_zeros, inputs = options.pop("materialize_grads", False), _listed(inputs)
    roots, starts = _roots(outputs, options.pop("grad_outputs", None))
    found = func(roots, list(map(_target, inputs)), starts, **options)

    def result(x: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return torch.zeros_like(x) if wants_zeros else None
        is_of_rows = isinstance(x, Proxy) and has_own_node(x)
        return true_gradient(gradient, x.form) if is_of_rows else gradient

    with torch.set_grad_enabled(options.get("create_graph", False)):
        return tuple(map(result, inputs, found))
