"""All that checking and planning a call read of its arguments, as a key that holds no tensor."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.attention.kernel_choice import sparsity_of
from seqweave.attention.kernels.base import Kernel
from seqweave.attention.norm_rope import NormRope
from seqweave.attention.options import Inputs, Options
from seqweave.plan.blocks import MaskBlock
from seqweave.plan.orders import Order
from seqweave.plan.problem import Pipeline

_IMMUTABLE = frozenset({type(None), bool, int, float, str, torch.dtype, Pipeline, Order})
_SEQUENCES = frozenset({list, tuple, range, torch.Size, MaskBlock})
_TENSORS = frozenset({Tensor, nn.Parameter})
_INTEGERS = frozenset({int})
_KERNEL = Options._fields.index("kernel")


def signature(
    inputs: Inputs[Tensor, Tensor | None], options: Options, kernel: Kernel | None
) -> Hashable | None:
    """None for arguments of any other than the usual types, whose equality might not say all."""
    values: list[Any] = [*options]
    values[_KERNEL] = None
    kinds = tuple(map(type, values))  # as 1.0 == 1, though only one of them is a count
    try:
        for at, kind in enumerate(kinds):
            if kind not in _IMMUTABLE:
                values[at] = _frozen(values[at])
        for x in inputs:
            if x is None:
                values.append(None)
            elif _is_plain(x):
                values.append((x.shape, x.dtype, x.device))
            else:
                return None
    except TypeError:
        return None
    mask = inputs.attn_mask
    able = kernel and (type(kernel), kernel.name, frozenset(kernel.abilities), sparsity_of(kernel))
    return kinds, tuple(values), None if mask is None else mask.stride(), able


def _is_plain(x: Any) -> bool:
    return type(x) in _TENSORS and not x.is_nested and x.layout is torch.strided


def _frozen(value: Any) -> object:
    kind = type(value)
    if kind in _SEQUENCES:
        return tuple(value if _INTEGERS.issuperset(map(type, value)) else map(_frozen, value))
    if kind in _IMMUTABLE:
        return kind, value
    if kind is NormRope:  # Its tensors are among the inputs.
        return _frozen(value.eps), _frozen(value.interleaved)
    if _is_plain(value) and value.is_cpu and not value.requires_grad:
        return kind, _frozen(value.tolist())
    raise TypeError(kind)
