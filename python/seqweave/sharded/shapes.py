"""Rules for operators that rearrange or repeat elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.fallback import gathering, resizing
from seqweave.sharded.names import RESHAPES_IN_PLACE, name_of
from seqweave.sharded.pointwise import pointwise
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import (
    Cut,
    Sharded,
    as_stored,
    call,
    fitted,
    local,
    placed,
    rule,
    shape_of,
    strided,
    whole,
)
from seqweave.torch_private import break_graph


def integers(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A shape or dimensions, given one by one, as a sequence, or by keyword."""
    given = [*args, *[x for name, x in kwargs.items() if name != "implicit"]]
    given = list(given[0]) if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
    return [int(n) if isinstance(n, Tensor) else n for n in given]


def _as_shape(x: Any, new: list[Any]) -> Any:
    if not isinstance(x, Sharded) or any([isinstance(n, (Tensor, torch.dtype)) for n in new]):
        return NotImplemented
    shape, cut = shape_of(x), x.cut
    count, known = prod(shape), prod([n for n in new if n != -1])
    if count == 0 or known == 0:
        return NotImplemented
    new = [count // known if n == -1 else n for n in new]
    found = runs.reshaped(cut.runs, shape, cut.dim, new) if prod(new) == count else None
    if found is None:
        return NotImplemented
    dim, held = found
    new[dim] = runs.held(held, cut.ranks.rank)
    return placed(local(x).reshape(new), cut, dim, held, cut.is_irregular)


@rule("contiguous")
def _contiguous(func: Any, x: Sharded, memory_format: Any = torch.contiguous_format) -> Any:
    """A copy on some ranks and a view on others would part them at the next write in place."""
    if x.cut.is_irregular:
        return placed(local(x).clone(memory_format=memory_format), x.cut)
    return pointwise(func, x, memory_format=memory_format)


@rule("view")
def _view(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _as_shape(x, integers(args, kwargs))


@rule("reshape")
def _reshape(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    new = integers(args, kwargs)
    if not isinstance(x, Sharded):
        return NotImplemented
    x = call(Tensor.contiguous, x) if x.cut.is_irregular else x
    result = _as_shape(x, new)
    # What is gathered is contiguous, so it would be viewed where one process makes a copy.
    if result is NotImplemented:
        return gathering(func, call(Tensor.contiguous, x), new)
    return result


@rule("view_as reshape_as")
def _reshape_as(func: Any, x: Tensor, other: Tensor) -> Any:
    return call(
        Tensor.view if name_of(func)[0] == "view_as" else Tensor.reshape, x, shape_of(other)
    )


@rule("flatten ravel")
def _flatten(func: Any, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = shape_of(x)
    start, stop = start_dim % len(shape), end_dim % len(shape) + 1
    if stop <= start + 1:
        return x if stop > start else NotImplemented
    return call(Tensor.reshape, x, [*shape[:start], prod(shape[start:stop]), *shape[stop:]])


@rule("unflatten")
def _unflatten(func: Any, x: Tensor, dim: int, sizes: Sequence[int]) -> Any:
    shape = shape_of(x)
    dim = dim % len(shape)
    return _as_shape(x, [*shape[:dim], *sizes, *shape[dim + 1 :]])


@rule("unsqueeze")
def _unsqueeze(func: Any, x: Sharded, dim: int) -> Any:
    rows = local(x).unsqueeze(dim)
    dim = x.cut.dim + (1 if dim % rows.dim() <= x.cut.dim else 0)
    return placed(rows, x.cut, dim, None, x.cut.is_irregular)


@rule("squeeze")
def _squeeze(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    dims = _squeezed(x, args, kwargs)
    return _as_shape(x, [n for dim, n in enumerate(shape_of(x)) if dim not in dims])


def _squeezed(x: Tensor, args: Any, kwargs: dict[str, Any]) -> list[int]:
    shape = shape_of(x)
    given = integers(args, kwargs) if args or kwargs else range(len(shape))
    return [dim % len(shape) for dim in given if shape[dim] == 1]


@rule("permute")
def _permute(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    dims = integers(args, kwargs)
    rows = local(x).permute(dims)
    return strided(rows, x.cut, [dim % len(dims) for dim in dims].index(x.cut.dim))


@rule("transpose swapaxes swapdims t mT")
def _transpose(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    first, second = integers(args, kwargs) or (-2, -1)
    rows = local(x)
    if rows.dim() < 2:
        return x
    first, second, dim = first % rows.dim(), second % rows.dim(), x.cut.dim
    return strided(
        rows.transpose(first, second), x.cut, {first: second, second: first}.get(dim, dim)
    )


@rule(" ".join(RESHAPES_IN_PLACE))
def _in_place(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        break_graph()  # It cannot follow a change of `cut`.
    name = name_of(func)[0]
    new = call(getattr(Tensor, name[:-1]), x, *args, **kwargs)
    if not isinstance(new, Sharded):
        raise resizing()
    if name == "squeeze_":  # This rank alone may have one row.
        args, kwargs = (_squeezed(x, args, kwargs),), {}
    as_stored(func, x, *args, **kwargs)
    x.cut = new.cut
    return x


@rule("set_ as_strided_")
def _refuse_storage(func: Any, *args: Any, **kwargs: Any) -> Any:
    raise resizing()


@rule("movedim moveaxis")
def _move(func: Any, x: Tensor, source: Any, destination: Any) -> Any:
    if not isinstance(source, int):
        return NotImplemented
    dims = list(range(len(shape_of(x))))
    dims.insert(destination % len(dims), dims.pop(source))
    return call(Tensor.permute, x, dims)


@rule("expand broadcast_to")
def _expand(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    sizes, shape = integers(args, kwargs), shape_of(x)
    dim = x.cut.dim + len(sizes) - len(shape)
    if sizes[dim] != -1 and sizes[dim] != shape[x.cut.dim]:
        return NotImplemented
    return strided(local(x).expand([*sizes[:dim], -1, *sizes[dim + 1 :]]), x.cut, dim)


@rule("expand_as")
def _expand_as(func: Any, x: Tensor, other: Tensor) -> Any:
    return call(Tensor.expand, x, shape_of(other))


@rule("repeat")
def _repeat(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    counts = integers(args, kwargs)
    dim = x.cut.dim + len(counts) - len(shape_of(x))
    return placed(local(x).repeat(counts), x.cut, dim, runs.repeated(x.cut.runs, counts[dim]))


@rule("repeat_interleave")
def _interleave(func: Any, x: Any, repeats: Any = None, dim: Any = None, **size: Any) -> Any:
    if not isinstance(x, Sharded) or isinstance(repeats, Tensor) or dim is None or repeats < 1:
        return NotImplemented
    held = runs.scaled(x.cut.runs, repeats if dim % len(shape_of(x)) == x.cut.dim else 1)
    return placed(local(x).repeat_interleave(repeats, dim), x.cut, None, held)


@rule("cat concat concatenate")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    shapes = [shape_of(x) for x in tensors]
    if any([len(shape) != len(shapes[0]) for shape in shapes]):
        return NotImplemented
    sharded = [(prod(shape_of(x)), x) for x in tensors if isinstance(x, Sharded)]
    largest, lead = sharded[0]
    for count, x in sharded:
        largest, lead = (count, x) if count > largest else (largest, lead)
    cut, dim = lead.cut, dim % len(shapes[0])
    if dim != cut.dim:
        return placed(torch.cat([fitted(x, cut.dim, cut) for x in tensors], dim), cut)
    pieces = []
    held: list[tuple[int, int]] = []
    for part, shape in zip(tensors, shapes, strict=True):
        own_runs = part.cut.runs if isinstance(part, Sharded) and part.cut.dim == dim else None
        pieces.append(whole(part) if own_runs is None else local(part))
        held.extend(own_runs or [(shape[dim], EVERY)])
    return placed(torch.cat(pieces, dim), Cut(dim, runs.tidy(held), cut.ranks))


@rule("stack")
def _stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return _cat(torch.cat, [call(Tensor.unsqueeze, x, dim) for x in tensors], dim)
