"""Rules for the operators that quantized linear layers call, by their registered names.

A layer's own code runs on sharded tensors, so what it reads from all tokens is the whole's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.fallback import gathering, natively
from seqweave.sharded.names import name_of
from seqweave.sharded.pointwise import on_rows
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import summed
from seqweave.sharded.recipes import discard
from seqweave.sharded.tensor import fitted, local, placed, rule

_FEWEST_INT_ROWS = 17  # that CUDA's integer product takes


def _operators(library: str, names: str) -> str:
    """Each may be called with its overload named, or without."""
    ends = "", ".default"
    return " ".join(f"torch._ops.{library}.{x}{end}" for x in names.split() for end in ends)


_BY_COLUMNS = _operators("bitsandbytes", "int8_vectorwise_quant int8_double_quant").split()


def reads_all_rows(func: Any) -> bool:
    """Whether it mixes tokens in a way that no trial shows: a NaN exceeds no threshold."""
    return name_of(func)[0] in _BY_COLUMNS


def _has_rows(x: Any, fewest: int = 2) -> bool:
    """Kernels take other paths for one row, and may fail on none."""
    if not isinstance(x, Sharded) or x.cut.dim == x.ndim - 1:
        return False
    return all([runs.held(x.cut.runs, rank) >= fewest for rank in range(x.cut.ranks.size)])


@rule(_operators("bitsandbytes", "gemm_4bit gemv_4bit"))
@rule(_operators("quanto", "qbytes_mm"))
@rule("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@rule("aten._weight_int8pack_mm aten._weight_int4pack_mm aten._weight_int4pack_mm_for_cpu")
def _by_weight(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The other arguments describe the weight."""
    return on_rows(func, x, 1, args, kwargs) if _has_rows(x) else NotImplemented


@rule("_int_mm aten._int_mm")
def _in_integers(func: Any, x: Any, weight: Tensor) -> Any:
    is_enough = _has_rows(x, _FEWEST_INT_ROWS if x.is_cuda else 2)
    return on_rows(func, x, 1, (weight,), {}) if is_enough else NotImplemented


@rule("out_dtype")
def _widened(func: Any, operator: Any, dtype: torch.dtype, *args: Any) -> Any:
    """torchao's integer product on a GPU."""
    discard()
    is_product = operator is torch.ops.aten.mm.default
    result = _in_integers(partial(func, operator, dtype), *args) if is_product else NotImplemented
    return gathering(func, operator, dtype, *args) if result is NotImplemented else result


@rule(_operators("quanto", "quantize_symmetric"))
def _by_given_scale(func: Any, x: Any, dtype: torch.dtype, dim: Any, scale: Tensor) -> Any:
    """Its `axis` comes as `dim`. With none, one scale serves all values."""
    return on_rows(func, x, 0, (dtype, None, scale), {}) if dim is None else NotImplemented


@rule(_operators("torchao", "choose_qparams_affine choose_scale_float8"))
@rule(_operators("torchao", "quantize_affine dequantize_affine"))
def _taken_apart(func: Any, *args: Any, **kwargs: Any) -> Any:
    """They are made of torch's operators, whose rules tell a row's scale from one for all rows."""
    return natively(getattr(func, "default", func).decompose, *args, **kwargs)


@rule(_operators("bitsandbytes", "int8_vectorwise_quant"))
def _without_outliers(func: Any, x: Any, threshold: float = 0.0) -> Any:
    """A column is left out if any token exceeds the threshold there."""
    if not _has_rows(x) or x.ndim != 2:
        return NotImplemented
    rows = local(x)
    count = len(rows)
    if threshold > 0:  # One more row, with each column's peak, stands for the other ranks' tokens.
        peaks = rows.detach().abs().nan_to_num_(0.0).amax(0, keepdim=True)
        rows = torch.cat([rows, summed(peaks.float(), x.cut.ranks, "max").to(rows.dtype)])
    values, scales, columns = func(rows, threshold)
    return placed(values[:count], x.cut), placed(scales[:count], x.cut), columns


def _with_row_scales(places: tuple[int, ...]) -> Callable[..., Any]:
    """For a product whose arguments at these `places` have a row for each token."""

    def product(func: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if not _has_rows(x) or x.ndim != 2 or len(args) <= max(places):
            return NotImplemented
        given = [fitted(a, 0 if place in places else -1, x.cut) for place, a in enumerate(args)]
        result = func(*given, **{name: fitted(a, -1, x.cut) for name, a in kwargs.items()})
        if isinstance(result, Tensor):
            return placed(result, x.cut)
        # The outliers come beside the product, or an empty vector if there are none.
        return tuple(placed(y, x.cut) if y is not None and y.ndim == 2 else y for y in result)

    return product


rule(_operators("bitsandbytes", "int8_scaled_mm"))(_with_row_scales((0, 2)))
rule(_operators("bitsandbytes", "int8_mixed_scaled_mm"))(_with_row_scales((0, 1, 3)))
