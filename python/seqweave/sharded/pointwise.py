"""Rules for operators that treat each row by itself."""

from typing import Any

from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.aliases import note_write
from seqweave.sharded.names import is_in_place, name_of
from seqweave.sharded.proxy import Proxy, Sharded
from seqweave.sharded.recipes import discard, step
from seqweave.sharded.tensor import fitted, local, operand, placed, rule


def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    writes = is_in_place(func) or kwargs.get("inplace", False)
    # A cut of length 1 may be broadcast, and then every rank needs that row.
    leads = [x for x in tensors if isinstance(x, Sharded) and runs.total(x.cut.runs) != 1]
    if len(leads) > 1:  # A cut of each frame then passes to the residual stream, and stays.
        leads.sort(key=lambda x: -runs.rounds(x.cut.runs))
    lead = args[0] if writes else tensors[0] if len(tensors) == 1 else leads[0] if leads else None
    if not isinstance(lead, Sharded):
        return NotImplemented
    cut, own_rows = lead.cut, local(lead)
    from_end = lead.ndim - cut.dim

    def rows(x: Any) -> Any:
        if x is lead:
            return own_rows
        return fitted(x, x.ndim - from_end, cut) if isinstance(x, Tensor) else x

    result = step(func, *map(rows, args), **{name: rows(x) for name, x in kwargs.items()})
    if writes:
        note_write(lead, own_rows)
    if writes or result is own_rows:
        return lead

    def like_lead(part: Tensor) -> Tensor:
        keeps_order = part.dim() == lead.ndim and "memory_format" not in kwargs
        return placed(part, cut, part.dim() - from_end, like=lead if keeps_order else None)

    if isinstance(result, tuple):
        return type(result)([like_lead(part) for part in result])
    return like_lead(result) if isinstance(result, Tensor) else result


@rule("new_zeros new_ones new_empty new_full new_empty_strided")
@rule("aten.new_zeros aten.new_ones aten.new_empty aten.new_full aten.new_empty_strided")
def _new(func: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(other, Proxy) for other in (*args, *kwargs.values())):
        return NotImplemented
    return func(x.rows, *args, **kwargs)


@rule("new_tensor")
def _new_tensor(func: Any, x: Any, data: Any, **kwargs: Any) -> Any:
    return func(x.rows if isinstance(x, Proxy) else x, data, **kwargs)


@rule("to type type_as")
def _convert(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Another tensor gives only its dtype and device."""
    others = [other.rows if isinstance(other, Proxy) else other for other in args]
    if any(isinstance(other, Proxy) for other in kwargs.values()):
        return NotImplemented
    if not isinstance(x, Sharded):
        return func(x, *others, **kwargs)
    if "memory_format" in kwargs:  # Whether that copies depends on the whole's strides.
        return NotImplemented
    rows = local(x)
    result = step(func, rows, *others, **kwargs)
    if not isinstance(result, Tensor):
        discard()
        return result
    return x if result is rows else placed(result, x.cut, like=x)


@rule("__eq__ __ne__")
def _compare(func: Any, x: Tensor, other: Any) -> Any:
    """Caches compare tensors with markers such as strings."""
    if isinstance(other, (Tensor, int, float, complex)):
        return pointwise(func, x, other)
    return (
        name_of(func)[0] == "__ne__" if other is None or isinstance(other, str) else NotImplemented
    )


@rule("where")
def _where(func: Any, *args: Any, **kwargs: Any) -> Any:
    return pointwise(func, *args, **kwargs) if len(args) + len(kwargs) == 3 else NotImplemented


def on_rows(func: Any, x: Any, last: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an operator that mixes only the `last` dimensions of `x`."""
    if not isinstance(x, Sharded) or x.cut.dim >= x.ndim - last:
        return NotImplemented
    rows, ranks = local(x), x.cut.ranks
    given = [operand(value, ranks) for value in args]
    named = {name: operand(value, ranks) for name, value in kwargs.items()}
    return placed(step(func, rows, *given, **named), x.cut)


@rule("linear")
def _linear(func: Any, x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_bias_by_row = bias is not None and bias.dim() > 1
    return NotImplemented if is_bias_by_row else on_rows(func, x, 1, (weight, bias), {})


@rule("one_hot")
def _one_hot(func: Any, x: Any, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else on_rows(func, x, 0, (num_classes,), {})


@rule("layer_norm rms_norm")
def _norm(func: Any, x: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(normalized_shape, int):
        return NotImplemented
    return on_rows(func, x, len(normalized_shape), (normalized_shape, *args), kwargs)
