"""Linear layers whose output a run never reads, so that their products need not be worked out.

A tile runs a module's code from its start. So the stage after attention projects q, k and v again,
and a run for the sake of backward ends in a product of which only the gradient matters.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from seqweave.backward_graph import nodes_from
from seqweave.torch_private import (
    TorchDispatchMode,
    base_of,
    inner_saving_hooks,
    tree_leaves,
    without_dispatch_modes,
)

_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm
# These tell the host nothing of a tensor's values, unless they give a tensor.
_OF_FORM = {"__get__", "__len__", "__setitem__", "dim", "numel", "size", "stride"}
_OF_FORM |= {"is_complex", "is_contiguous", "is_floating_point"}

Run = Callable[[list[Tensor]], Sequence[Tensor]]


def skipping_unread(
    module: nn.Module, run: Run, sample: Sequence[Tensor], needs: Sequence[bool] | None
) -> AbstractContextManager[object]:
    """A context for other calls of `run`. It goes by the flow of data, and never by values.

    needs: the inputs that backward wants gradients for. Only gradients then hold, not results.
    """
    if torch.is_inference_mode_enabled():
        return nullcontext()
    weights = {id(x) for x in module.parameters() if type(x) is nn.Parameter}
    saved: list[Any] = []
    with (
        without_dispatch_modes(),  # Selective checkpointing would keep the sample's products.
        torch.enable_grad(),
        inner_saving_hooks(lambda x: saved.append(x.grad_fn), lambda x: x),
    ):
        given = zip(sample, needs or map(Tensor.is_floating_point, sample), strict=True)
        inputs = [x.detach().requires_grad_(need).clone() for x, need in given]
        with _Flow() as flow:
            results = run(inputs)
    read = set(nodes_from(x.grad_fn for x in results))
    if needs is not None:  # A Function may keep anything that it has made of its inputs.
        saved += [x for x in read if isinstance(x, BackwardCFunction)]
        read &= set(nodes_from(saved))
    read |= {None, *nodes_from(flow.escaped)}
    saved.clear()  # The graph holds the hook.
    unread = weights & {x for x, _ in flow.products}
    unread -= {x for x, node in flow.products if node in read}
    return _Skipping(unread) if unread else nullcontext()


class _Flow(TorchFunctionMode):
    """Notes the linear layers' calls, and the uses of values that autograd's graph leaves out."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[tuple[int, Any]] = []  # a weight's id, and the output's node
        self.escaped: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # The graph then is one Function.
            return func(*args, **kwargs or {})
        given = [x.grad_fn for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        result = func(*args, **kwargs or {})
        found = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        name = getattr(func, "__name__", "")
        if func is linear and len(args) > 1:  # A write may replace a view's node, but keeps this.
            self.products.append((id(args[1]), base_of(result).grad_fn))
        if given and not found and name not in _OF_FORM:  # Other rows may take another branch.
            self.escaped += [node for _, node in self.products]
        is_recorded = torch.is_grad_enabled() and all(x.requires_grad for x in found)
        if (found and not is_recorded) or name == "__setitem__":
            self.escaped += given
        return result


class _Skipping(TorchFunctionMode):
    def __init__(self, weights: Collection[int]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is linear and len(args) > 1 and not torch.compiler.is_compiling()
        with _WithoutProducts() if is_linear and id(args[1]) in self._weights else nullcontext():
            return func(*args, **kwargs or {})


class _WithoutProducts(TorchDispatchMode):
    """Autograd still records them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS:
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_full((*left.shape[:-1], right.shape[-1]), torch.nan)
