"""Rules for operators that may give a view.

Each runs first on a twin with no data. That gives torch's own checks, the shape and strides that
one process would get, and whether it would get a view or a copy.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.aliases import Origin, as_alias, memory_of, writes_of
from seqweave.sharded.fallback import gathering, log_gather, natively, resizing
from seqweave.sharded.history import gathered, linked, local
from seqweave.sharded.names import name_of, words
from seqweave.sharded.proxy import Form, Proxy, Sharded, form_of, wrapped
from seqweave.sharded.ranks import Cut
from seqweave.sharded.recipes import discard, step
from seqweave.sharded.runs import Runs
from seqweave.sharded.tensor import placed, rule
from seqweave.torch_private import (
    are_aliases,
    break_graph,
    is_below_autograd,
    is_tracing,
    tree_leaves,
    tree_map_only,
    without_dispatch,
)

VIEWS: set[str] = set()
_DETACHING = words("detach data")
_LEFT_TO_TORCH = words("as_strided to pin_memory")  # A twin cannot stand in for these.
_ALL = slice(None)


class Part(NamedTuple):
    """This rank's rows of a view."""

    rows: Tensor
    dim: int
    runs: Runs


def _twin(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _form(x: Proxy, seen: Tensor, cut: Cut | None) -> Form:
    offset = x.form.offset * x.dtype.itemsize // seen.dtype.itemsize + seen.storage_offset()
    return form_of(seen.shape, seen.stride(), offset, cut, x.form.ranks)


def _alias(x: Proxy, rows: Tensor, form: Form, has_history: bool = True) -> Proxy:
    # Torch gives a view its base's version counter, which an inference tensor cannot have.
    is_odd = is_below_autograd() and torch.is_inference_mode_enabled() and not x.is_inference()
    with torch.inference_mode(False) if is_odd else nullcontext():
        view = wrapped(rows, form)
    return as_alias(linked(view), x, has_history)


def _viewed(x: Proxy, seen: Tensor, part: Part | Tensor, has_history: bool = True) -> Proxy:
    if isinstance(part, Tensor):
        return _alias(x, part, _form(x, seen, None), has_history)
    cut = None if runs.is_whole(part.runs) else Cut(part.dim, part.runs, x.form.ranks)
    return _alias(x, part.rows, _form(x, seen, cut), has_history)


def _view_rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function of the operator, a sharded tensor, the twin's result and the arguments."""

    def register(parts_of: Callable[..., Any]) -> Callable[..., Any]:
        def view(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(x, Proxy):
                return _of_plain(func, x, args, kwargs)
            if x.origin is not None:
                return NotImplemented
            args, kwargs = _without_proxies(func, args, kwargs)
            twin = _twin(x)
            seen = func(twin, *args, **kwargs)
            if seen is twin and not is_below_autograd():
                return x
            if isinstance(x, Sharded):
                parts = parts_of(func, x, seen, *args, **kwargs)
            else:
                parts = step(func, local(x), *args, **kwargs)
            if parts is NotImplemented:
                return parts
            if isinstance(seen, Tensor):
                return _viewed(x, seen, parts, name_of(func)[0] not in _DETACHING)
            return type(seen)([_viewed(x, *pair) for pair in zip(seen, parts, strict=True)])

        VIEWS.update(names.split())
        rule(names)(view)
        return parts_of

    return register


def _without_proxies(func: Any, args: Any, kwargs: Any) -> Any:
    """Another tensor gives only its shape to `view_as` and its kin, and to the rest a number."""
    if not any(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))):
        return args, kwargs
    discard()
    take = _twin if name_of(func)[0].endswith("_as") else gathered
    return tree_map_only(Proxy, take, (args, kwargs))


def _of_plain(func: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
    args, kwargs = _without_proxies(func, args, kwargs)
    return func(x, *args, **kwargs)


def gathered_view(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A view that no cut describes."""
    discard()
    name = name_of(func)[0]
    if not is_below_autograd() and (name in _LEFT_TO_TORCH or not isinstance(x, Proxy)):
        return natively(func, x, *args, **kwargs)
    args, kwargs = _without_proxies(func, args, kwargs)
    if name == "as_strided":
        x, args = _whole_storage(x, *args, **kwargs)
        kwargs = {}
    seen = func(twin := _twin(x), *args, **kwargs)
    if not is_below_autograd() and (
        seen is twin or not all(are_aliases(view, twin) for view in tree_leaves(seen))
    ):
        return natively(func, x, *args, **kwargs)
    if isinstance(x, Sharded):
        log_gather(func, x)
        origin = Origin(x, (), writes_of(x))
        rows = origin.gather()[1]
    else:
        rows, origin = local(x), x.origin
    results = func(rows, *args, **kwargs)

    def view(rows: Tensor, seen: Tensor, index: int | None) -> Proxy:
        made = _viewed(x, seen, rows, name not in _DETACHING)
        if origin is not None:
            made.origin = origin._replace(steps=(*origin.steps, (func, args, kwargs, index)))
        return made

    if isinstance(seen, Tensor):
        return view(results, seen, None)
    pairs = enumerate(zip(results, seen, strict=True))
    return type(seen)([view(*pair, index) for index, pair in pairs])


def _whole_storage(
    x: Proxy, size: Any, stride: Any, storage_offset: int | None = None
) -> tuple[Proxy, tuple[Any, ...]]:
    """Strides count in the storage of the tensor that `x` is a view of."""
    memory = memory_of(x)
    form = memory.form
    span = sum((n - 1) * stride for n, stride in zip(form.shape, form.strides, strict=True)) + 1
    if form.cut is None or form.offset or span != prod(form.shape) or memory.rows.dtype != x.dtype:
        raise ValueError(
            "as_strided on this view of a split tensor is something seqweave cannot follow. "
            "Call contiguous() first"
        )
    root = as_alias(wrapped(memory.rows.detach(), form), x, False)
    return root, (size, stride, x.form.offset if storage_offset is None else storage_offset)


@_view_rule(
    "detach data alias permute transpose swapaxes swapdims t T mT H mH adjoint movedim moveaxis"
)
def _reordered(func: Any, x: Sharded, seen: Tensor, *args: Any, **kwargs: Any) -> Any:
    marked = [3 if dim == x.cut.dim else 2 for dim in range(x.ndim)]
    dim = func(torch.empty(marked, device="meta"), *args, **kwargs).shape.index(3)
    return Part(step(func, local(x), *args, **kwargs), dim, x.cut.runs)


@_view_rule("view_as_complex view_as_real real imag conj _conj _neg_view")
def _of_elements(func: Any, x: Sharded, seen: Tensor) -> Any:
    if x.cut.dim >= seen.dim():
        return NotImplemented
    rows = local(x)
    if rows.numel() == 0 and seen.dim() < rows.dim():  # Its strides may be any.
        rows = step(Tensor.clone, rows, memory_format=torch.contiguous_format)
    return Part(step(func, rows), *x.cut[:2])


@_view_rule("expand broadcast_to expand_as")
def _expanded(func: Any, x: Sharded, seen: Tensor, *args: Any, **kwargs: Any) -> Any:
    sizes, dim = list(seen.shape), x.cut.dim + seen.dim() - x.ndim
    if sizes[dim] != x.shape[x.cut.dim]:
        return NotImplemented
    sizes[dim] = -1
    return Part(step(Tensor.expand, local(x), sizes), dim, x.cut.runs)


@_view_rule("split split_with_sizes chunk")
def _pieces(func: Any, x: Sharded, seen: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    cut = x.cut
    dims = (dim for piece in seen for dim in range(x.ndim) if piece.shape[dim] != x.shape[dim])
    dim = next(dims, None)
    if dim is None:
        return NotImplemented if len(seen) > 1 else [Part(local(x)[...], *cut[:2])]
    lengths, parts = [piece.shape[dim] for piece in seen], [cut.runs] * len(seen)
    if dim == cut.dim:
        starts = [sum(lengths[:index]) for index in range(len(seen))]
        parts = [runs.between(cut.runs, a, a + n) for a, n in zip(starts, lengths, strict=True)]
        lengths = [runs.held(part, cut.ranks.rank) for part in parts]
    pieces = step(Tensor.split_with_sizes, local(x), lengths, dim)
    return [Part(rows, cut.dim, part) for rows, part in zip(pieces, parts, strict=True)]


@_view_rule("unbind")
def _unbound(func: Any, x: Sharded, seen: Sequence[Tensor], dim: int = 0) -> Any:
    dim = dim % x.ndim
    if dim == x.cut.dim:
        return NotImplemented
    kept = x.cut.dim - (dim < x.cut.dim)
    return [Part(rows, kept, x.cut.runs) for rows in step(Tensor.unbind, local(x), dim)]


def _reshaped(x: Sharded, shape: Sequence[int], copies: bool) -> Part | None:
    found = runs.reshaped(x.cut.runs, x.shape, x.cut.dim, shape) if prod(shape) else None
    if found is None:
        return None
    sizes, rows = list(shape), local(x)
    sizes[found[0]] = runs.held(found[1], x.cut.ranks.rank)
    if copies:  # on every rank, although some could do without
        rows = step(Tensor.clone, rows, memory_format=torch.contiguous_format)
    return Part(step(Tensor.view, rows, sizes), *found)


_RESHAPES = "view _unsafe_view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze"
VIEWS.update(_RESHAPES.split(), ("contiguous", "__getitem__", "select", "narrow", "slice"))


@rule(_RESHAPES)
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy):
        return _of_plain(func, x, args, kwargs)
    args, kwargs = _without_proxies(func, args, kwargs)
    twin = _twin(x)
    if name_of(func)[0] in ("view", "view_as") and not is_below_autograd():
        # A kernel on one device, such as attention's, may have given other strides than ours.
        seen = func(twin.contiguous(), *args, **kwargs)
        if seen.dtype == x.dtype:
            seen = twin.reshape(seen.shape)
    else:
        seen = func(twin, *args, **kwargs)
    if seen is twin and not is_below_autograd():
        return x
    if seen.dtype != x.dtype:
        return NotImplemented
    if not are_aliases(seen, twin) and name_of(func)[0] != "_unsafe_view":
        part = _reshaped(x, seen.shape, True) if isinstance(x, Sharded) else None
        if part is None:
            return gathering(_copy_as, x, seen.shape)
        return placed(part.rows, Cut(part.dim, part.runs, x.form.ranks))
    if not isinstance(x, Sharded):
        is_own = x.origin is None
        return (
            _viewed(x, seen, step(Tensor.view, local(x), seen.shape)) if is_own else NotImplemented
        )
    part = _reshaped(x, seen.shape, False)
    return NotImplemented if part is None else _viewed(x, seen, part)


def _copy_as(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


_copy_as.__name__, _copy_as.__module__ = "reshape", "torch"  # as the log shows it


@rule("contiguous")
def _contiguous(func: Any, x: Proxy, memory_format: Any = torch.contiguous_format) -> Any:
    if x.is_contiguous(memory_format=memory_format):
        return x
    rows = step(Tensor.clone, local(x), memory_format=memory_format)
    if not isinstance(x, Sharded):
        return rows
    return placed(rows, x.cut, like=_twin(x).contiguous(memory_format=memory_format))


def _spelled_out(index: Any, ndim: int) -> list[Any] | None:
    """An entry for each dimension, and the Nones. Beside slices, one may be a list of places."""
    items = list(index) if isinstance(index, tuple) else [index]
    integers = [x for x in items if isinstance(x, int | torch.SymInt)]
    others = [x for x in items if x is not None and x is not ... and not isinstance(x, slice)]
    lists = [x for x in others if not isinstance(x, int | torch.SymInt)]
    if any(isinstance(x, bool) for x in integers) or len(lists) + bool(integers) > 1:
        return None
    if lists and not (isinstance(lists[0], Tensor) and lists[0].dim() == 1):
        return None
    bounds = (n for x in items if isinstance(x, slice) for n in (x.start, x.stop, x.step))
    if any(isinstance(x, Proxy) for x in (*lists, *bounds)):
        return None
    missing = ndim - sum(x is not None and x is not ... for x in items)
    at = [place for place, x in enumerate(items) if x is ...] or [len(items)]
    if missing < 0 or len(at) > 1:
        return None
    return [*items[: at[0]], *[_ALL] * missing, *items[at[0] + 1 :]]


def _bound(value: Any, default: int, length: int) -> int:
    if value is None:
        return default
    value = value if isinstance(value, torch.SymInt) else int(value)
    value = value + length if value < 0 else value
    return 0 if value < 0 else value if value <= length else length


@rule("__getitem__")
def _get(func: Any, x: Any, index: Any) -> Any:
    if not isinstance(x, Proxy):
        return gathering(func, x, index)
    items = _spelled_out(index, x.ndim)
    if items is None:
        return NotImplemented if _is_basic(index) else gathering(func, x, index)
    is_copy = any(isinstance(item, Tensor) for item in items)
    if not isinstance(x, Sharded):
        if is_copy or x.origin is not None:
            return gathering(func, x, index) if is_copy else NotImplemented
        return _viewed(x, _twin(x)[index], step(Tensor.__getitem__, local(x), index))
    cut = x.cut
    place = [place for place, item in enumerate(items) if item is not None][cut.dim]
    item, length = items[place], x.shape[cut.dim]
    if isinstance(item, Tensor) or (isinstance(item, slice) and item.step not in (None, 1)):
        return gathering(func, x, index) if is_copy else NotImplemented
    seen = None if is_copy else _twin(x)[index]
    if isinstance(item, slice):
        start, stop = _bound(item.start, 0, length), _bound(item.stop, length, length)
    else:
        start, stop = item % length, item % length + 1
    held = runs.between(cut.runs, start, stop)
    if not isinstance(item, slice) and not runs.is_whole(held):  # Only that row is gathered.
        if length == 1 or is_below_autograd():
            return NotImplemented
        items[place] = 0
        return gathered_view(func, x.narrow(cut.dim, start, 1), tuple(items))
    first = runs.held(runs.between(cut.runs, 0, start), cut.ranks.rank)
    last = first + runs.held(held, cut.ranks.rank)
    items[place] = slice(first, last) if isinstance(item, slice) else first
    rows = step(Tensor.__getitem__, local(x), tuple(items))
    dim = sum(item is None or isinstance(item, slice | Tensor) for item in items[:place])
    return placed(rows, cut, dim, held) if seen is None else _viewed(x, seen, Part(rows, dim, held))


def _is_basic(index: Any) -> bool:
    """Whether it gives a view."""
    items = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(x, list | tuple | bool) or getattr(x, "ndim", 0) for x in items)


def _along(x: Any, dim: int, item: Any) -> Any:
    if not isinstance(x, Proxy) or not -x.ndim <= dim < x.ndim:
        return NotImplemented
    return _get(Tensor.__getitem__, x, (*[_ALL] * (dim % x.ndim), item))


@rule("select")
def _select(func: Any, x: Any, dim: int, index: int) -> Any:
    return NotImplemented if isinstance(index, Tensor) else _along(x, dim, index)


@rule("slice")
def _slice(
    func: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _along(x, dim, slice(start, end, step))


@rule("narrow")
def _narrow(func: Any, x: Any, dim: int, start: int, length: int) -> Any:
    if isinstance(start, Tensor) or not -x.ndim <= dim < x.ndim:
        return NotImplemented
    start = start + x.shape[dim] if start < 0 else start
    is_inside = 0 <= start <= start + length <= x.shape[dim]
    return _along(x, dim, slice(start, start + length)) if is_inside else NotImplemented


@rule("__setitem__")
def _set(func: Any, x: Any, index: Any, value: Any) -> Any:
    items = _spelled_out(index, x.ndim) if isinstance(x, Sharded) else None
    if items is None or any(isinstance(item, Tensor) for item in items):
        return NotImplemented
    target = x[index]
    if not isinstance(value, Tensor):
        target.fill_(value)
        return None
    while value.dim() > target.dim() and value.shape[0] == 1:
        value = value[0]
    target.copy_(value)
    return None


_IN_PLACE = "unsqueeze_ squeeze_ transpose_ t_ swapaxes_ swapdims_"
VIEWS.update(_IN_PLACE.split())


@rule(_IN_PLACE)
def _reshape_in_place(func: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    """The proxy takes the place of its view."""
    if is_tracing():
        break_graph(func)
    view = getattr(x, name_of(func)[0][:-1])(*args, **kwargs)
    if view is x:
        return x
    if type(view) is not type(x):
        raise resizing()
    rows = local(view)
    with torch.no_grad(), without_dispatch():
        natively(func, x, *args, **kwargs)
    x.rows, x.form, x.origin, x.link = rows, view.form, view.origin, None
    return linked(x)
