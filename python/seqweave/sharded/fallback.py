"""An operator that has no rule runs on gathered operands, which is always exact."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from seqweave.compiling import only_inlined
from seqweave.sharded import callers, runs
from seqweave.sharded.names import is_in_place, is_mutating_op, name_of
from seqweave.sharded.tensor import (
    FALLBACK,
    RULES,
    Cut,
    Sharded,
    as_stored,
    cut_as,
    cut_evenly,
    local,
    own,
    shape_of,
    whole,
)

_log = logging.getLogger("seqweave")
_writes: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
# These may give a view of their input.
_VIEWS = set(
    [
        "__getitem__",
        "view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "ravel",
        "squeeze",
        "unsqueeze",
        "select",
        "narrow",
        "split",
        "chunk",
        "unbind",
        "tensor_split",
        "permute",
        "transpose",
        "t",
        "T",
        "mT",
        "movedim",
        "swapaxes",
        "expand",
        "expand_as",
        "unfold",
        "diagonal",
        "as_strided",
        "view_as_real",
        "view_as_complex",
        "detach",
        "data",
    ]
)


class GatheredView(Tensor):
    """A view of a gathered copy of `source`. Writing to it writes there, as to a real view."""

    source: Sharded
    gathered: Tensor
    writes: list[int]  # to the source, when the two were last equal

    @classmethod
    @only_inlined()
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func)[0], kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and callers.want_local_rows(cls, name):
            return as_stored(func, *args, **kwargs)
        if name == "__get__" or RULES.get(name) is as_stored:
            return RULES[name](func, *args, **kwargs)
        first, operands = args[0] if args else None, tree_map(_read, args)
        if isinstance(first, GatheredView) and name in ("conv2d", "conv3d"):  # tokens, as an image
            operands = cut_evenly(operands[0], -2, first.source.cut.ranks), *operands[1:]
        result = func(*operands, **tree_map(_read, kwargs))
        for x in _written(func, args, kwargs):
            if isinstance(x, GatheredView):
                x.writes[0] = _write_back(x.source, x.gathered)
        if isinstance(first, GatheredView) and name in _VIEWS:
            return _as_views(result, first.source, first.gathered, first.writes)
        return first if is_in_place(func) and result is not None else result


def note_write(x: Tensor, count: int = 1) -> int:
    """Count a write to a sharded tensor, and give the total. Inference tensors have no version."""
    if torch.compiler.is_compiling():
        return 0
    storage = as_stored(Tensor.untyped_storage, x)
    _writes[storage] = total = _writes.get(storage, 0) + count
    return total


def gathering(func: Any, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)[0]
    sources = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Sharded)]
    if not sources:
        raise ValueError(f"{name} was given a sharded tensor inside an object: pass it directly")
    if not torch.compiler.is_compiling() and _log.isEnabledFor(logging.INFO):
        _log.info("%s gathers %s in %s", name, shape_of(sources[0]), callers.place_in_model())
    pairs = [(x, whole(x)) for x in sources]

    def gathered(x: Any) -> Any:
        for source, copy in pairs:
            if source is x:
                return copy
        return x

    result = func(*tree_map(gathered, args), **tree_map(gathered, kwargs))
    for x in _written(func, args, kwargs):
        if isinstance(x, Sharded):
            _write_back(x, gathered(x))
    if is_in_place(func) or kwargs.get("out") is not None:
        return None if result is None else kwargs.get("out", args[0])
    if name in _VIEWS and isinstance(args[0], Sharded):
        return _as_views(result, args[0], gathered(args[0]), [note_write(args[0], 0)])
    return _cut_again(result, sources[0].cut) if isinstance(result, Tensor) else result


RULES[FALLBACK] = gathering


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if is_mutating_op(func):
        return list(tree_leaves((args, kwargs)))
    first = args[0] if is_in_place(func) or kwargs.get("inplace") else None
    return list(tree_leaves((first, kwargs.get("out"))))


def _write_back(x: Sharded, gathered: Tensor) -> int:
    local(x).copy_(own(gathered, x.cut.dim, x.cut.runs, x.cut.ranks.rank))
    return note_write(x)


def _read(x: Any) -> Any:
    if not isinstance(x, GatheredView):
        return x
    if note_write(x.source, 0) > x.writes[0]:
        x.gathered.copy_(whole(x.source))
        x.writes[0] = note_write(x.source, 0)
    return local(x)


def _as_views(result: Any, source: Sharded, gathered: Tensor, writes: list[int]) -> Any:
    def as_view(x: Any) -> Any:
        is_copy = not torch.compiler.is_compiling() and (
            x.untyped_storage() is not gathered.untyped_storage()
        )
        if is_copy:
            return x
        view = x.as_subclass(GatheredView)
        view.source, view.gathered, view.writes = source, gathered, writes
        return view

    return tree_map(as_view, result)


def _cut_again(result: Tensor, cut: Cut) -> Tensor:
    """So that one operator with no rule does not leave all that follows it whole."""
    length = runs.total(cut.runs)
    if isinstance(result, Sharded) or result.layout != torch.strided or length == 1:
        return result
    if result.dim() > cut.dim and result.shape[cut.dim] == length:
        return cut_as(result, cut)
    dims = [dim for dim in range(result.dim()) if result.shape[dim] == length]
    return cut_as(result, Cut(dims[0], cut.runs, cut.ranks)) if len(dims) == 1 else result


def plain(x: Any) -> Any:
    """`x` as an ordinary whole tensor, of whichever kind it is."""
    return whole(_read(x))
