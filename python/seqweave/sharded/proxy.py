"""The tensor classes. They have no storage, so nothing can take a rank's rows for the whole."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.ranks import Cut, SequenceGroup
from seqweave.torch_private import OwnDispatchKey, is_tracing, refuse_address, wrapper_subclass

_MOST_FORMS = 4096


class Form(NamedTuple):
    """The tensor as one process would have it, and where this rank's rows lie in that."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    cut: Cut | None  # None if this rank has all of it
    ranks: SequenceGroup


class Proxy(Tensor):
    """`dispatch` and `tracing` give it the methods by which torch asks."""

    rows: Tensor
    form: Form
    link: Any = None  # the grad_fn that the history of `rows` agrees with
    line: object = None  # shared with the aliases whose history a write to it changes
    # `aliases` has the classes of these three.
    memory: Any = None
    doubt: Any = None
    origin: Any = None
    retained: Tensor | None = None  # its gradient, after retain_grad

    # Models read these all the time, and torch's own would each ask `__torch_function__`.
    shape = property(attrgetter("form.shape"))  # type: ignore[assignment]
    ndim = property(attrgetter("rows.ndim"))  # type: ignore[assignment]
    dtype = property(attrgetter("rows.dtype"))  # type: ignore[assignment]
    device = property(attrgetter("rows.device"))  # type: ignore[assignment]
    is_nested = property(attrgetter("rows.is_nested"))  # type: ignore[assignment]


class Sharded(Proxy):
    """Each rank holds some of its rows."""

    @property
    def cut(self) -> Cut:
        return self.form.cut  # type: ignore[return-value]


class WholeView(Proxy):
    """A view of a sharded tensor that every rank has all of.

    Those are rows that all ranks hold, such as text, or else a gathered copy with an `origin`.
    """


def _refuse_data(x: Tensor, data: Tensor) -> bool:
    raise ValueError(
        "a split tensor cannot become another tensor's .data, which seqweave cannot follow. "
        "Assign sw.whole(x)"
    )


# `y.data = x` asks no subclass, and would leave `y` with no memory.
_KEY = OwnDispatchKey({"_has_compatible_shallow_copy_type": _refuse_data})
KEYS = _KEY.keys


def wrapped(rows: Tensor, form: Form) -> Proxy:
    """With no history. csrc/replay.cpp makes the same."""
    kind = WholeView if form.cut is None else Sharded
    x: Proxy = wrapper_subclass(
        kind, *form[:3], dtype=rows.dtype, device=rows.device, _extra_dispatch_keys=KEYS
    )
    refuse_address(x)
    x.rows, x.form = rows, form
    return x


def form_of(
    shape: Sequence[int], strides: Sequence[int], offset: int, cut: Cut | None, ranks: SequenceGroup
) -> Form:
    """Equal forms are one object, by which a recipe is found."""
    form = Form(torch.Size(shape), tuple(strides), offset, cut, ranks)
    if not all(type(n) is int for n in (*shape, *strides, offset)) or is_tracing():
        return form
    if len(ranks.forms) > _MOST_FORMS:
        ranks.forms.clear()
    known: Form = ranks.forms.setdefault(form, form)
    return known


def dense_form(rows: Tensor, cut: Cut, like: Tensor | None = None) -> Form:
    """For a new tensor, whose dimensions lie in memory in the order of those of `rows`.

    A rank with under two rows shows no such order, so then it is `like`'s, or the usual one.
    """
    shape = list(rows.shape)
    shape[cut.dim] = runs.total(cut.runs)
    model = like if runs.is_thin(cut.runs, cut.ranks.size) else rows
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if model is None else memory_order(model)):
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return form_of(shape, strides, 0, cut, cut.ranks)


def memory_order(x: Tensor) -> list[int]:
    """Its dimensions from the outermost. Those that have no say stay where they are."""
    order = list(range(x.dim()))
    if x.is_contiguous():
        return order
    strides = x.stride()
    places = [dim for dim in order if x.shape[dim] != 1 and strides[dim] != 0]
    for place, dim in zip(places, sorted(places, key=lambda d: -strides[d]), strict=True):
        order[place] = dim
    return order


def in_order(x: Tensor, order: list[int]) -> Tensor:
    """`x` or a copy, with no gaps, and its dimensions in that order in memory."""
    if order == sorted(order):
        return x.contiguous()
    turned = x.permute(order)
    back = [order.index(dim) for dim in range(len(order))]
    return x if turned.is_contiguous() else turned.contiguous().permute(back)
