"""Linear layers whose output a run never reads, so that their products need not be worked out.

A tile runs a module's code from its start. So the stage after attention projects q, k and v again,
and a run for the sake of backward ends in a product of which only the gradient matters.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from seqweave.backward_graph import gradients_past_hooks, nodes_from
from seqweave.torch_private import (
    TorchDispatchMode,
    base_of,
    inner_saving_hooks,
    without_dispatch_modes,
)

_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm
_Places = frozenset[int]  # of weights, among a module's
_verdicts: WeakKeyDictionary[nn.Module, dict[tuple[_Places, bool], bool]] = WeakKeyDictionary()

Run = Callable[[list[Tensor]], Sequence[Tensor]]


def skipping_unread(
    module: nn.Module, run: Run, sample: Sequence[Tensor], for_backward: bool
) -> AbstractContextManager[object]:
    """A context for other calls of `run`. Their results hold, or else only their gradients do.

    The graph of a run on `sample` names the layers. It misses a use that has no gradient, so once
    for each finding the sample must also come out the same with NaN in their place.
    """
    if torch.is_inference_mode_enabled():
        return nullcontext()
    weights = list(module.parameters())
    # Selective checkpointing counts operators, and the generators must not tell who has checked.
    with without_dispatch_modes(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in sample]
        unread = _unread(weights, run, inputs, for_backward)
        known, key = _verdicts.setdefault(module, {}), (unread, for_backward)
        if unread and key not in known:
            sources = [x for x in (*inputs, *weights) if x.requires_grad and for_backward]
            outcomes = (_outcome(_Linears(weights, x), run, inputs, sources) for x in (unread, ()))
            known[key] = all(map(torch.equal, *outcomes))
    return _Linears(weights, unread) if known.get(key) else nullcontext()


def _unread(weights: list[Any], run: Run, inputs: list[Tensor], for_backward: bool) -> _Places:
    saved: list[Any] = []
    with (
        _Linears(weights, (), notes=True) as linears,
        inner_saving_hooks(lambda x: saved.append(x.grad_fn), lambda x: x),
    ):
        read = set(nodes_from(x.grad_fn for x in run(inputs)))
    if for_backward:
        read &= set(nodes_from(saved))
    saved.clear()  # The graph holds the hook.
    needed = {place for place, node in linears.calls if node is None or node in read}
    return frozenset(place for place, _ in linears.calls) - needed


def _outcome(
    linears: "_Linears", run: Run, inputs: list[Tensor], sources: list[Tensor]
) -> Sequence[Tensor]:
    """The results, or if there are `sources`, their gradients."""
    with linears, inner_saving_hooks(lambda x: x.detach(), lambda x: x):
        results = run(inputs)
    if not sources:
        return results
    roots = [x for x in results if x.requires_grad]
    with torch.autograd.set_detect_anomaly(False):
        found = gradients_past_hooks(roots, sources, [torch.ones_like(x) for x in roots])
    return [x for x in found if x is not None]


class _Linears(TorchFunctionMode):
    def __init__(self, weights: list[Any], skipped: Any, notes: bool = False) -> None:
        super().__init__()
        self.calls: list[tuple[int, Any]] = []  # a weight's place, and the output's node
        self._places = {id(x): i for i, x in enumerate(weights) if type(x) is nn.Parameter}
        self._skipped, self._notes = skipped, notes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = func is linear and len(args) > 1 and not torch.compiler.is_compiling()
        if not is_linear or (place := self._places.get(id(args[1]))) is None:
            return func(*args, **kwargs or {})
        with _WithoutProducts() if place in self._skipped else nullcontext():
            output = func(*args, **kwargs or {})
        if self._notes:  # The node of a view, unlike its base's, may be replaced by a write.
            self.calls.append((place, base_of(output).grad_fn))
        return output


class _WithoutProducts(TorchDispatchMode):
    """Autograd still records them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS:
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_full((*left.shape[:-1], right.shape[-1]), torch.nan)
