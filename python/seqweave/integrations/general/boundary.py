"""The edges of a model's parts, where tokens are cut and gathered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.compiling import in_graph, only_inlined
from seqweave.integrations.common import Split
from seqweave.integrations.general.blocks import (
    has_channels_first,
    row_unit,
    token_arguments,
    token_dim,
)
from seqweave.integrations.general.plan import Call, Rule
from seqweave.integrations.patching import Arguments, Patch
from seqweave.sharded import Sharded, cut_evenly, whole
from seqweave.sharded.aliases import was_written
from seqweave.sharded.history import tie_outputs
from seqweave.sharded.tensor import cut_as
from seqweave.torch_private import DisableTorchFunctionSubclass, in_backward, tree_map

_CUTS = "seqweave cuts"  # in an autograd node's metadata, by output


class Visit:
    """Whether a model's parts are being run by one of its entries."""

    def __init__(self, may_run_alone: bool) -> None:
        self.depth, self._was_alone, self._may_run_alone = 0, False, may_run_alone

    def is_split(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        if not self.depth and in_backward():  # A checkpoint's rerun does as its forward did.
            return not self._was_alone
        if not (self.depth or self._may_run_alone):
            raise not_through_call()
        self._was_alone = not self.depth
        return not self._was_alone


class Boundary(Patch):
    """Stands for one module's forward. A compiled module compiles only what lies inside."""

    def __init__(self, model: nn.Module, split: Split, module: nn.Module, visit: Visit) -> None:
        super().__init__(model, split)
        self.module, self.visit, self.arguments = module, visit, Arguments.of(module)
        self.channels_first = has_channels_first(module)
        self.rules: list[Rule] = []
        self.cuts = self.aligns = False
        self.gather: Callable[[Any], Any] | None = None
        self.replace(module, "forward", self.forward)

    @only_inlined(with_callees=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        args, kwargs, copies = self._enter(args, kwargs)
        if torch.compiler.is_compiling() or self.visit.depth:
            return self._leave(self.original(*args, **kwargs), copies)
        self.split.ranks.enter(self.module)
        try:
            return self._leave(self.original(*args, **kwargs), copies)
        finally:
            self.split.ranks.leave()

    @only_inlined()
    def _enter(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[tuple[Tensor, Tensor]]]:
        if not self.visit.is_split():
            return args, kwargs, []
        given, ranks = self.arguments.named(args, kwargs), self.split.ranks
        named = dict(given)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            named = {name: _as_in_forward(x) for name, x in given.items()}
        if self.rules:
            call = Call(self.module, named, ranks)
            for rule in self.rules:
                rule(call)
            named = call.arguments
        for name in token_arguments(named) if self.cuts else ():
            if not isinstance(x := named[name], Sharded):
                dim = token_dim(x, self.channels_first)
                unit = row_unit(x.shape[dim], ranks.size) if self.aligns else 1
                named[name] = cut_evenly(x, dim, ranks, unit)
        copies = [
            (x, named[name])
            for name, x in given.items()
            if isinstance(named.get(name), Sharded) and not isinstance(x, Sharded)
        ]
        return *self.arguments.passed(named, len(args)), copies

    @only_inlined()
    def _leave(self, output: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
        if not torch.compiler.is_compiling():
            tie_outputs()
        for given, copy in copies:
            _write_back(given, copy)
        return output if self.gather is None else self.gather(output)


@in_graph
def _write_back(given: Tensor, copy: Any) -> None:
    if was_written(copy):
        given.copy_(whole(copy))


def gathered(output: Any) -> Any:
    """With each tensor in it whole."""

    def leaf(x: Any) -> Any:
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            for field in dataclasses.fields(x):
                object.__setattr__(x, field.name, gathered(getattr(x, field.name)))
        return whole(x)

    return tree_map(leaf, output)


def first_gathered(output: Any) -> Any:
    """What follows a coder's result is its cache, which it takes back as it is."""
    if type(output) is tuple and output:
        return whole(output[0]), *output[1:]
    return gathered(output)


def checked_arguments(module: nn.Module, rules: Sequence[Rule]) -> Arguments:
    arguments = Arguments.of(module)
    for rule in rules:
        if (name := getattr(rule, "argument", None)) and not arguments.accepts(name):
            raise ValueError(
                f"the plan names the argument {name!r}, which {type(module).__name__} does not take"
            )
    return arguments


def not_through_call() -> ValueError:
    return ValueError(
        "call a parallelized model as model(...): its forward method or one of its layers alone "
        "skips the hooks that compare and split the inputs"
    )


def _as_in_forward(x: Any) -> Any:
    """Offloading to pinned memory gathers a checkpoint's input, whose rerun needs its cut."""
    with DisableTorchFunctionSubclass():
        node: Any = x.grad_fn if isinstance(x, Tensor) else None
        if node is None:
            return x
        place = _CUTS, x.output_nr
    if isinstance(x, Sharded):
        node.metadata[place] = x.cut
    elif in_backward() and (cut := node.metadata.get(place)):
        return cut_as(whole(x), cut)
    return x
