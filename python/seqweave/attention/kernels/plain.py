"""Any callable `f(q, k, v)` as a kernel, differentiated by its own autograd."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from seqweave.attention.kernels.base import Gradients, Kernel, KernelOptions, KernelResult
from seqweave.backward_graph import leaves_from
from seqweave.torch_private import inner_saving_hooks

Attention = Callable[..., Tensor]
HEAD_RANGE = "head_range"  # A callable with such a parameter is told which query heads it has.


class _Graph(NamedTuple):
    output: GradientEdge
    inputs: list[GradientEdge]
    saved: list[Tensor]  # filled only while it runs


class _Entry(torch.autograd.Function):
    """Starts a graph at q, k and v. As leaves, they would stay alive under checkpointing."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)


class PlainKernel(Kernel):
    """What the callable saves for backward is handed to the outer Function to keep.

    Checkpointing and offloading then see one set of saved tensors, and rerun the forward once.
    """

    abilities = frozenset({"backward", "value_width"})

    def __init__(self, function: Attention) -> None:
        self.name = _name(function)
        self._function = function
        self._takes_heads = takes_heads(function)
        self._records = torch.is_grad_enabled()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        told = {HEAD_RANGE: options.heads} if self._takes_heads else {}
        if not self._records:
            return KernelResult(self._function(q, k, v, **told))
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        anchor = torch.empty(0, requires_grad=options.training)
        with torch.enable_grad(), inner_saving_hooks(keep, saved.__getitem__):
            inputs = _Entry.apply(anchor, [q, k, v])
            out = self._function(*inputs, **told)
        if not isinstance(out, Tensor):
            return KernelResult(out)
        if out.requires_grad and leaves_from(get_gradient_edge(out).node, inputs[0].grad_fn):
            raise ValueError("it uses a tensor that requires grad, besides q, k and v")
        if not options.training:
            return KernelResult(out)
        if not out.requires_grad:
            raise ValueError("its output has no gradient, but q, k or v needs one")
        graph = _Graph(get_gradient_edge(out), list(map(get_gradient_edge, inputs)), saved)
        result = KernelResult(out.detach(), None, tuple(saved), graph)
        saved.clear()
        return result

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        graph: _Graph = result.memo
        graph.saved[:] = result.saved
        grads = torch.autograd.grad(
            [graph.output], graph.inputs, [grad], retain_graph=True, allow_unused=True
        )
        graph.saved.clear()
        dq, dk, dv = (
            torch.zeros_like(x) if dx is None else dx
            for x, dx in zip((q, k, v), grads, strict=True)
        )
        return dq, dk, dv, None


def parameters_of(function: Callable[..., Any]) -> list[str]:
    try:
        called = function.forward if isinstance(function, torch.nn.Module) else function
        return list(inspect.signature(called).parameters)
    except (TypeError, ValueError):  # A builtin shows no signature.
        return []


def takes_heads(function: Callable[..., Any]) -> bool:
    return HEAD_RANGE in parameters_of(function)


def _name(function: Callable[..., Any]) -> str:
    """With a partial's plain keywords, since ranks compare kernels by name."""
    if not isinstance(function, partial):
        return getattr(function, "__name__", type(function).__name__)
    keywords = sorted(function.keywords.items())
    plain = (f"{key}={value!r}" for key, value in keywords if isinstance(value, int | float | str))
    return f"{_name(function.func)}({', '.join(plain)})"
