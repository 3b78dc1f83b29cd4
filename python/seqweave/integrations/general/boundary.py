"""The edges of a model's parts, where tokens are cut and gathered."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.attention.api import attention
from seqweave.compiling import only_inlined
from seqweave.integrations.common import Split
from seqweave.integrations.general.blocks import (
    has_channels_first,
    main_argument,
    row_unit,
    token_dim,
)
from seqweave.integrations.general.plan import Call, Rule
from seqweave.integrations.patching import Arguments, Patch
from seqweave.sharded import SequenceGroup, Sharded, cut_evenly, runs, whole
from seqweave.sharded.fallback import note_write, plain
from seqweave.sharded.tensor import Cut, as_stored, fitted, placed
from seqweave.torch_private import in_backward, tree_map, writes_to

_CUTS = "seqweave cuts"  # in an autograd node's metadata, by output
_REMEMBERED = 256  # shapes of a block's input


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

    def refuse_backward(self, *_: object) -> None:
        if self.depth:
            raise ValueError(
                "a parallelized model cannot differentiate its blocks within its own forward, "
                "where a rank has only its part of the gradient. Take it outside, and average "
                'it with sw.all_reduce(grad, group, op="mean")'
            )


class Boundary(Patch):
    """Stands for one module's forward. A compiled module compiles only what lies inside."""

    def __init__(self, model: nn.Module, split: Split, module: nn.Module, visit: Visit) -> None:
        super().__init__(model, split)
        self.module, self.visit, self.arguments = module, visit, Arguments.of(module)
        self.channels_first = has_channels_first(module)
        self.rules: list[Rule] = []
        self.cuts = self.aligns = False
        self._shapes: deque[torch.Size] = deque(maxlen=_REMEMBERED)
        self.gather: Callable[[Any], Any] | None = None
        self.replace(module, "forward", self.forward)

    @only_inlined(with_callees=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        args, kwargs, copies = self._enter(args, kwargs)
        return self._leave(self.original(*args, **kwargs), copies)

    @only_inlined()
    def _enter(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[tuple[Tensor, Sharded]]]:
        if not self.visit.is_split():
            return args, kwargs, []
        given = self.arguments.named(args, kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            given = {name: _as_in_forward(x) for name, x in given.items()}
        call = Call(self.module, dict(given), self.split.ranks)
        for rule in self.rules:
            rule(call)
        named = call.arguments
        if self.cuts and (name := main_argument(named)):
            named[name] = self._cut(named[name], self.split.ranks)
        copies = [
            (x, named[name])
            for name, x in given.items()
            if isinstance(named.get(name), Sharded) and not isinstance(x, Sharded)
        ]
        for _, copy in () if torch.compiler.is_compiling() else copies:
            if copy.grad_fn is not None:
                copy.grad_fn.register_prehook(self.visit.refuse_backward)
        return *self.arguments.passed(named, len(args)), copies

    def _cut(self, x: Tensor, ranks: SequenceGroup) -> Tensor:
        if not torch.compiler.is_compiling():
            self._check_rerun(x)
        if isinstance(x, Sharded):
            return x
        dim = token_dim(x, self.channels_first)
        return cut_evenly(x, dim, ranks, row_unit(x.shape[dim], ranks.size) if self.aligns else 1)

    def _check_rerun(self, x: Tensor) -> None:
        if not in_backward():
            if x.shape not in self._shapes:
                self._shapes.append(x.shape)
        elif (
            not isinstance(x, Sharded)
            and 0 < len(self._shapes) < _REMEMBERED
            and x.shape not in self._shapes
        ):
            raise ValueError(
                f"a checkpoint reruns {type(self.module).__name__} on this rank's rows, and no "
                "longer knows how they were cut. With hooks on saved tensors, pass "
                "use_reentrant=False, and make the model's input require a gradient"
            )

    @only_inlined()
    def _leave(self, output: Any, copies: list[tuple[Tensor, Sharded]]) -> Any:
        for given, copy in copies:
            if _was_written(copy):
                given.copy_(whole(copy))
        return output if self.gather is None else self.gather(output)


class FusedAttention(Patch):
    """Runs a plan's `fused` forward, where the tokens are cut as `sw.attention` takes them."""

    def __init__(
        self,
        model: nn.Module,
        split: Split,
        module: nn.Module,
        fused: Callable[..., Any],
    ) -> None:
        super().__init__(model, split)
        self.module, self.fused = module, fused
        self.arguments = Arguments.of(module)
        self.replace(module, "forward", self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = {} if self.model is None else self.arguments.named(args, kwargs)
        x = named.get(main_argument(named) or "")
        is_simple = isinstance(x, Sharded) and runs.is_simple(x.cut.runs, x.cut.ranks.size)
        if not (isinstance(x, Sharded) and is_simple and x.cut.dim == 1):
            return self.original(*args, **kwargs)
        return self.fused(self.module, partial(_attend, x.cut), **named)


def _attend(cut: Cut, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    ranks = cut.ranks
    if (transform := options.get("qk_transform")) is not None and transform.cos is not None:
        cos, sin = [fitted(x, x.dim() - 2, cut) for x in (transform.cos, transform.sin)]
        options["qk_transform"] = dataclasses.replace(transform, cos=cos, sin=sin)
    options.update({name: x for name, x in ranks.options.items() if x is not None})
    options["attn_mask"] = plain(options.get("attn_mask"))
    q, k, v = [fitted(x, 1, cut) for x in (q, k, v)]
    sizes = [length for length, _ in cut.runs]
    return placed(attention(q, k, v, ranks.group, sizes=sizes, check=False, **options), cut)


def gathered(output: Any) -> Any:
    """With each tensor in it whole."""

    def leaf(x: Any) -> Any:
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            vars(x).update(gathered(vars(x)))
        return plain(x)

    return tree_map(leaf, output)


def first_gathered(output: Any) -> Any:
    """What follows a coder's result is its cache, which it takes back as it is."""
    if type(output) is tuple and output:
        return plain(output[0]), *output[1:]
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


def _was_written(copy: Tensor) -> bool:
    """Compiled code counts its writes only in the version."""
    if torch.compiler.is_compiling():
        return False
    return bool(note_write(copy, 0) or writes_to(copy))


def _as_in_forward(x: Any) -> Any:
    """Hooks on saved tensors, as in offloading, hand a checkpoint's rerun plain local rows."""
    node: Any = x.grad_fn if isinstance(x, Tensor) else None
    if node is None:
        return x
    if isinstance(x, Sharded):
        node.metadata[_CUTS, x.output_nr] = x.cut, as_stored(Tensor.size, x)
        return x
    cut, shape = node.metadata.get((_CUTS, x.output_nr), (None, None))
    return placed(x, cut) if in_backward() and x.shape == shape else x
