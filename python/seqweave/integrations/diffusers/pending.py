"""Tensors that a lane may still be computing, so that a pipeline can go on to its next pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    tree_leaves,
    tree_map_only,
    uncompiled,
    wrapper_subclass,
)

# What pipelines do to one pass's result before they start the next. Each gives one tensor, and
# changes none. Any other use, even a look at the shape, waits for the values.
_CAN_WAIT = {
    *("to", "float", "half", "bfloat16", "type_as", "contiguous", "clone", "detach"),
    *("__getitem__", "reshape", "view", "permute", "transpose", "squeeze", "unsqueeze"),
    *("flatten", "unflatten", "neg", "add", "sub", "mul", "div", "__rsub__"),
}


class Pending(Tensor):
    """Turns into an ordinary tensor, in place, when its Backlog is settled."""

    backlog: "Backlog"
    source: object  # the pass that it comes from

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, *others = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Pending))
        name = getattr(func, "__name__", "")
        can_wait = (
            name in _CAN_WAIT and func is getattr(Tensor, name) and not torch.is_grad_enabled()
        )
        if can_wait and all(x.source is first.source for x in others):
            args, kwargs = tree_map_only(Tensor, _snapshot, (args, kwargs))
            return first.backlog.promise(first.source, partial(func, *args, **kwargs))
        first.backlog.settle()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            f"parallel guidance cannot hand a denoiser's result straight to {func}, as in "
            "torch.tensor(result): use a method of the result, such as .to(), or a 1-D group"
        )


class Backlog:
    """Promised tensors. The first that is needed calls `fetch`, and then all get their values."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self._promises: list[tuple[Pending, Callable[[], Tensor]]] = []
        self._is_broken = False

    def promise(self, source: object, compute: Callable[[], Tensor]) -> Tensor:
        pending = wrapper_subclass(Pending, ())
        pending.backlog, pending.source = self, source
        self._promises.append((pending, compute))
        return pending

    def settle(self) -> None:
        if self._is_broken:
            raise RuntimeError("this tensor is from a pipeline call that failed, and has no values")
        promises, self._promises = self._promises, []
        if promises:
            self._is_broken = True
            self._fetch()
            for pending, compute in promises:
                with torch.no_grad():
                    value = compute().detach()
                with DisableTorchFunctionSubclass():
                    torch.utils.swap_tensors(pending, value)
            self._is_broken = False

    def abandon(self) -> None:
        self._promises, self._is_broken = [], True


def _snapshot(x: Tensor) -> Tensor:
    """The pipeline may overwrite an operand before the operation is carried out."""
    return x if isinstance(x, Pending) else x.clone()
