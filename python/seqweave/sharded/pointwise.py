"""Rules for a tensor's attributes, and for operators that treat each row by itself."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import callers, runs
from seqweave.sharded.fallback import note_write, resizing
from seqweave.sharded.names import is_in_place, method_name, name_of
from seqweave.sharded.tensor import (
    POINTWISE,
    RULES,
    Sharded,
    as_stored,
    fitted,
    local,
    placed,
    rule,
    shape_of,
    whole,
)

rule(
    "dtype device layout ndim dim ndimension itemsize element_size get_device stride is_contiguous "
    "storage_offset untyped_storage is_floating_point is_complex is_conj is_neg is_inference "
    "is_cpu is_cuda is_xpu is_mps is_meta is_mkldnn is_nested is_sparse is_quantized is_pinned "
    "requires_grad is_leaf grad_fn output_nr retain_grad retains_grad register_hook "
    "record_stream result_type names _version _base _is_view __hash__ __dir__"
)(as_stored)


@rule("__get__")
def bound_method(getter: Any, x: Any) -> Any:
    """The compiler cannot trace those of Tensor's methods that are written in Python."""
    method = getattr(Tensor, method_name(getter))
    return lambda *args, **kwargs: type(x).__torch_function__(method, (), (x, *args), kwargs)


@rule("__set__")
def _assign(setter: Any, x: Tensor, value: Any) -> Any:
    if method_name(setter) != "data" or not isinstance(x, Sharded):
        return as_stored(setter, x, value)
    if shape_of(value) != shape_of(x):
        raise resizing()
    return as_stored(setter, x, fitted(value, x.cut.dim, x.cut))


@rule("new_zeros new_ones new_empty new_full new_tensor")
def _new(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if any([isinstance(other, Sharded) for other in (*args, *kwargs.values())]):
        return NotImplemented
    return func(local(x), *args, **kwargs)


@rule("requires_grad_ detach_")
def _flag(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    as_stored(func, x, *args, **kwargs)
    return x


@rule("shape size")
def _size(func: Any, x: Tensor, dim: int | None = None) -> Any:
    return torch.Size(shape_of(x)) if dim is None else shape_of(x)[dim]


@rule("numel nelement")
def _numel(func: Any, x: Tensor) -> int:
    return prod(shape_of(x))


@rule("__len__")
def _length(func: Any, x: Tensor) -> int:
    return shape_of(x)[0]


@rule("__repr__ __format__")
def _describe(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> str:
    """Exchanges nothing, since often one rank alone prints."""
    return f"Sharded({shape_of(x)}, cut in dimension {x.cut.dim}; this rank has {local(x)})"


@rule("__deepcopy__")
def _copy(func: Any, x: Sharded, memo: object) -> Tensor:
    return placed(local(x).detach().clone(), x.cut)


@rule("__reduce_ex__")
def _pickle(func: Any, x: Sharded, protocol: int) -> Any:
    raise TypeError("a sharded tensor cannot be saved: take sw.whole(x) on every rank first")


@rule("data_ptr __cuda_array_interface__")
def _refuse_address(func: Any, x: Sharded) -> Any:
    raise ValueError(
        f"{callers.place_in_model()} hands a split tensor's address to a kernel that seqweave "
        "cannot follow. Register that kernel with torch.library.custom_op, or pass it sw.whole(x)"
    )


@rule("to type type_as")
def _convert(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Another tensor gives only its dtype and device."""
    others = [local(other) if isinstance(other, Sharded) else other for other in args]
    if any([isinstance(other, Sharded) for other in kwargs.values()]):
        return NotImplemented
    if not isinstance(x, Sharded):
        return func(x, *others, **kwargs)
    rows = local(x)
    result = func(rows, *others, **kwargs)
    if not isinstance(result, Tensor):
        return result
    return x if result is rows else placed(result, x.cut, None, None, x.cut.is_irregular)


def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    writes = is_in_place(func) or kwargs.get("inplace", False)
    # A cut of length 1 may be broadcast, and then every rank needs that row.
    leads = [x for x in tensors if isinstance(x, Sharded) and runs.total(x.cut.runs) != 1]
    lead = args[0] if writes else tensors[0] if len(tensors) == 1 else leads[0] if leads else None
    if not isinstance(lead, Sharded):
        return NotImplemented
    cut = lead.cut
    own_rows = local(lead)
    from_end = own_rows.dim() - cut.dim

    def rows(x: Any) -> Any:
        if x is lead:
            return own_rows
        return fitted(x, len(shape_of(x)) - from_end, cut) if isinstance(x, Tensor) else x

    result = func(*[rows(x) for x in args], **{name: rows(x) for name, x in kwargs.items()})
    if writes:
        note_write(lead)
        return lead

    def like_lead(part: Tensor) -> Tensor:  # whose strides it takes
        return placed(part, cut, part.dim() - from_end, None, cut.is_irregular)

    if isinstance(result, tuple):
        return type(result)([like_lead(part) for part in result])
    return like_lead(result) if isinstance(result, Tensor) else result


RULES[POINTWISE] = pointwise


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
    if not isinstance(x, Sharded) or x.cut.dim >= (rows := local(x)).dim() - last:
        return NotImplemented
    others = {name: whole(value) for name, value in kwargs.items()}
    return placed(func(rows, *[whole(value) for value in args], **others), x.cut)


@rule("linear")
def _linear(func: Any, x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_bias_by_row = bias is not None and bias.dim() > 1
    return NotImplemented if is_bias_by_row else on_rows(func, x, 1, (weight, bias), {})


@rule("view_as_complex view_as_real")
def _pairs(func: Any, x: Sharded) -> Any:
    last = 1 if name_of(func)[0] == "view_as_complex" else 0
    if x.cut.dim >= len(shape_of(x)) - last:
        return NotImplemented
    return placed(func(local(x)), x.cut, None, None, x.cut.is_irregular)


@rule("one_hot")
def _one_hot(func: Any, x: Any, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else on_rows(func, x, 0, (num_classes,), {})


@rule("layer_norm rms_norm")
def _norm(func: Any, x: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    return on_rows(func, x, len(normalized_shape), (normalized_shape, *args), kwargs)
