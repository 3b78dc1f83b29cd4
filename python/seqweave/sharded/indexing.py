"""Rules for operators that take or set part of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.fallback import gathering, note_write
from seqweave.sharded.tensor import Sharded, call, local, placed, rule, shape_of, strided

_ALL = slice(None)


def _rows(x: Sharded, start: int, stop: int) -> Tensor:
    cut = x.cut
    before = runs.held(runs.between(cut.runs, 0, start), cut.ranks.rank)
    held = runs.between(cut.runs, start, stop)
    rows = local(x).narrow(cut.dim, before, runs.held(held, cut.ranks.rank))
    return placed(rows, cut, None, held, cut.is_irregular or stop - start != runs.total(cut.runs))


def _bound(value: Any, default: int, length: int) -> int:
    if value is None:
        return default
    value = int(value) if isinstance(value, Tensor) else value
    value = value + length if value < 0 else value
    return 0 if value < 0 else value if value <= length else length


def _spelled_out(index: Any, ndim: int) -> list[Any] | None:
    """An entry for each dimension, and the Nones. Beside slices, one may be a list of places."""
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [x for x in items if x is not None and x is not ... and not isinstance(x, (int, slice))]
    has_integers = any([isinstance(x, int) for x in items])
    if any([isinstance(x, bool) for x in items]) or len(lists) + has_integers > 1:
        return None
    if lists and (type(lists[0]) is not Tensor or lists[0].dim() != 1):
        return None
    missing = ndim - len([x for x in items if x is not None and x is not ...])
    at = [place for place, x in enumerate(items) if x is ...] or [len(items)]
    return None if missing < 0 else [*items[: at[0]], *[_ALL] * missing, *items[at[0] + 1 :]]


@rule("__getitem__")
def _get(func: Any, x: Any, index: Any) -> Any:
    shape = shape_of(x)
    items = _spelled_out(index, len(shape)) if isinstance(x, Sharded) else None
    if items is None:
        return NotImplemented
    place = [place for place, item in enumerate(items) if item is not None][x.cut.dim]
    item, length = items[place], shape[x.cut.dim]
    if isinstance(item, int) and -length <= item < length:
        row, items[place] = _rows(x, item % length, item % length + 1), 0
        return gathering(func, row, tuple(items)) if isinstance(row, Sharded) else row[tuple(items)]
    if not isinstance(item, slice) or item.step not in (None, 1):
        return NotImplemented
    if item.start is not None or item.stop is not None:
        x = _rows(x, _bound(item.start, 0, length), _bound(item.stop, length, length))
    items[place] = _ALL
    if not isinstance(x, Sharded):
        return x[tuple(items)]
    dim = len([item for item in items[:place] if not isinstance(item, int)])
    return strided(local(x)[tuple(items)], x.cut, dim)


@rule("__setitem__")
def _set(func: Any, x: Any, index: Any, value: Any) -> Any:
    items = _spelled_out(index, len(shape_of(x))) if isinstance(x, Sharded) else None
    if items is None or any([isinstance(item, Tensor) for item in items]):
        return NotImplemented
    target = call(Tensor.__getitem__, x, index)
    if not isinstance(value, Tensor):
        call(Tensor.fill_, target, value)
    elif len(shape_of(value)) <= len(shape_of(target)):
        call(Tensor.copy_, target, value)
    else:
        return NotImplemented
    note_write(x)  # Rows that all ranks hold come as a plain tensor, which counts nothing.
    return None


@rule("select")
def _select(func: Any, x: Any, dim: int, index: int) -> Any:
    return call(Tensor.__getitem__, x, (*[_ALL] * (dim % len(shape_of(x))), index))


@rule("narrow")
def _narrow(func: Any, x: Any, dim: int, start: int, length: int) -> Any:
    shape = shape_of(x)
    start = start + shape[dim] if start < 0 else start
    if not 0 <= start <= start + length <= shape[dim]:
        return NotImplemented
    return call(Tensor.__getitem__, x, (*[_ALL] * (dim % len(shape)), slice(start, start + length)))


def _pieces(x: Sharded, lengths: Sequence[int], dim: int) -> Any:
    shape, cut = shape_of(x), x.cut
    if sum(lengths) != shape[dim]:
        return NotImplemented
    if dim % len(shape) != cut.dim:
        return tuple([strided(rows, cut) for rows in local(x).split_with_sizes(lengths, dim)])
    parts, start = [], 0
    for length in lengths:
        parts.append(runs.between(cut.runs, start, start + length))
        start = start + length
    pieces = local(x).split_with_sizes([runs.held(part, cut.ranks.rank) for part in parts], dim)
    pairs, is_irregular = zip(pieces, parts, strict=True), cut.is_irregular or len(parts) > 1
    return tuple([placed(rows, cut, None, part, is_irregular) for rows, part in pairs])


@rule("split split_with_sizes")
def _split(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    sizes, *dims = [*args, *[kwargs[name] for name in sorted(kwargs, reverse=True)]]
    dim = dims[0] if dims else 0
    if not isinstance(x, Sharded) or isinstance(sizes, Tensor):
        return NotImplemented
    if isinstance(sizes, (list, tuple)):
        return _pieces(x, sizes, dim)
    length = shape_of(x)[dim]
    if length == 0 or sizes < 1:
        return NotImplemented
    rest = [length % sizes] if length % sizes != 0 else []
    return _pieces(x, [sizes for _ in range(length // sizes)] + rest, dim)


@rule("chunk")
def _chunk(func: Any, x: Tensor, chunks: int, dim: int = 0) -> Any:
    return _split(torch.split, x, (shape_of(x)[dim] + chunks - 1) // chunks, dim)


@rule("unbind")
def _unbind(func: Any, x: Sharded, dim: int = 0) -> Any:
    dim = dim % len(shape_of(x))
    if dim == x.cut.dim:
        return NotImplemented
    kept = x.cut.dim - (1 if dim < x.cut.dim else 0)
    return tuple([strided(rows, x.cut, kept) for rows in local(x).unbind(dim)])


@rule("index_select")
def _index_select(func: Any, x: Any, dim: int, index: Tensor) -> Any:
    if not isinstance(x, Sharded) or isinstance(index, Sharded):
        return NotImplemented
    is_along_cut = dim % len(shape_of(x)) == x.cut.dim
    return NotImplemented if is_along_cut else placed(func(local(x), dim, index), x.cut)
