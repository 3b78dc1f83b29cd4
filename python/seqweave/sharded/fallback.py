"""An operator that has no rule runs on gathered operands, which is always exact."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from seqweave.compiling import only_inlined
from seqweave.sharded import bypasses, callers, runs
from seqweave.sharded.names import (
    RESHAPES_IN_PLACE,
    is_in_place,
    is_view_op,
    name_of,
    words,
    written_by_schema,
)
from seqweave.sharded.tensor import (
    FALLBACK,
    RULES,
    Cut,
    Sharded,
    as_stored,
    call,
    cut_as,
    cut_evenly,
    local,
    own,
    shape_of,
    whole,
)
from seqweave.torch_private import tree_leaves, tree_map, writes_to

_log = logging.getLogger("seqweave")
_writes: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
_ON_ITSELF = RESHAPES_IN_PLACE | {"requires_grad_", "detach_", "__set__"}
# These may give a view of their input. Only the compiler, which shows no storage, needs telling.
_VIEWS = words(
    "__getitem__ view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze select "
    "narrow split chunk unbind tensor_split permute transpose t T mT movedim swapaxes swapdims "
    "moveaxis H mH adjoint split_with_sizes hsplit vsplit dsplit broadcast_to expand expand_as "
    "unfold diagonal as_strided view_as_real view_as_complex detach data"
)


class GatheredView(bypasses.Proxy):
    """A view of a gathered copy of `source`. Writing to it writes there, as to a real view."""

    source: Sharded
    gathered: Tensor
    writes: list[int]  # to the source, when the two were last equal

    @classmethod
    @only_inlined()
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, is_pointwise), kwargs = name_of(func), kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            bypasses.note_inlined()
        elif callers.want_local_rows(cls, func):
            return as_stored(func, *args, **kwargs)
        if name in ("__get__", "backward", "grad") or RULES.get(name) is as_stored:
            return RULES[name](func, *args, **kwargs)
        if name in _ON_ITSELF:
            return as_stored(func, *args, **kwargs)
        first, operands = args[0] if args else None, tree_map(_read, args)
        if isinstance(first, GatheredView) and name in ("conv2d", "conv3d"):  # tokens, as an image
            operands = cut_evenly(operands[0], -2, first.source.cut.ranks), *operands[1:]
        versions = _versions(func, args, kwargs)
        result = call(func, *operands, **tree_map(_read, kwargs))
        for x in _written(func, args, kwargs) + _changed(versions):
            if isinstance(x, GatheredView):
                x.writes[0] = _write_back(x.source, x.gathered)
        if first is not None and is_in_place(func):
            return None if result is None else first
        if isinstance(first, GatheredView) and _may_view(func, name, is_pointwise):
            return _as_views(result, first.source, first.gathered, first.writes)
        return result


def note_write(x: Tensor, count: int = 1) -> int:
    """Count a write to a sharded tensor, and give the total. Inference tensors have no version."""
    if torch.compiler.is_compiling():
        return 0
    storage = as_stored(Tensor.untyped_storage, x)
    _writes[storage] = total = _writes.get(storage, 0) + count
    return total


def gathering(func: Any, *args: Any, **kwargs: Any) -> Any:
    name, is_pointwise = name_of(func)
    sources = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Sharded)]
    if not sources:
        raise ValueError(f"{name} was given a sharded tensor inside an object: pass it directly")
    if not torch.compiler.is_compiling() and _log.isEnabledFor(logging.INFO):
        _log.info("%s gathers %s in %s", name, shape_of(sources[0]), callers.place_in_model())
    pairs = [(x, whole(x)) for x in sources]
    if _is_script(func) and torch.is_inference_mode_enabled():  # for their versions
        with torch.inference_mode(False), torch.no_grad():
            pairs = [(x, copy.clone()) for x, copy in pairs]
    versions = _versions(func, [copy for _, copy in pairs])

    def gathered(x: Any) -> Any:
        for source, copy in pairs:
            if source is x:
                return copy
        return x

    result = call(func, *tree_map(gathered, args), **tree_map(gathered, kwargs))
    changed = [x for x, copy in pairs if any([copy is other for other in _changed(versions)])]
    for x in _written(func, args, kwargs) + changed:
        if isinstance(x, Sharded):
            _write_back(x, gathered(x))
    if is_in_place(func) or kwargs.get("out") is not None:
        return None if result is None else kwargs.get("out", _first(args, kwargs))
    for source, copy in pairs:
        if result is copy:
            return source
    if _may_view(func, name, is_pointwise):
        result = _as_views(result, *pairs[0], [note_write(sources[0], 0)])
    if name in _VIEWS or isinstance(result, GatheredView):
        return result
    return _cut_again(result, sources[0].cut) if isinstance(result, Tensor) else result


RULES[FALLBACK] = gathering


def resizing() -> ValueError:
    return ValueError(
        f"{callers.place_in_model()} changes a split tensor's shape or storage in place, which "
        "seqweave cannot follow. Make a new tensor"
    )


def _may_view(func: Any, name: str, is_pointwise: bool) -> bool:
    """A gathered copy has strides of its own, so `contiguous` and its kin say nothing."""
    if name in _VIEWS or is_view_op(func):
        return True
    return not (torch.compiler.is_compiling() or is_pointwise or name == "to")


def _first(args: Any, kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    keys = written_by_schema(func)
    if keys:
        return list(
            tree_leaves([x for key, x in (*enumerate(args), *kwargs.items()) if key in keys])
        )
    first = _first(args, kwargs) if is_in_place(func) or kwargs.get("inplace") else None
    return list(tree_leaves((first, kwargs.get("out"))))


def _is_script(func: Any) -> bool:
    return not torch.compiler.is_compiling() and isinstance(func, bypasses.SCRIPTS)


def _versions(func: Any, *operands: Any) -> list[tuple[Tensor, int | None]]:
    """Nothing else tells what a TorchScript function writes to."""
    if not _is_script(func):
        return []
    tensors = [x for x in tree_leaves(operands) if isinstance(x, Tensor)]
    return [(x, writes_to(x)) for x in tensors]


def _changed(versions: list[tuple[Tensor, int | None]]) -> list[Tensor]:
    return [x for x, version in versions if version is None or writes_to(x) != version]


def _write_back(x: Sharded, gathered: Tensor) -> int:
    if list(gathered.shape) != shape_of(x):
        raise resizing()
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
    def is_view(x: Any) -> bool:
        is_dense = type(x) is Tensor and x.layout == torch.strided
        return is_dense and x.untyped_storage() is gathered.untyped_storage()

    def as_view(x: Any) -> Any:
        if not (torch.compiler.is_compiling() or is_view(x)):
            return x
        view = x.as_subclass(GatheredView)
        view.source, view.gathered, view.writes = source, gathered, writes
        return view

    if type(result) in (tuple, list):
        return type(result)([as_view(x) for x in result])
    return as_view(result)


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
