"""Writes, and the views that must see them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from seqweave.sharded import recipes
from seqweave.sharded.history import has_own_node, linked, local, relink
from seqweave.sharded.proxy import Proxy, Sharded, in_order, memory_order
from seqweave.sharded.ranks import Cut, joined, own
from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    base_of,
    break_graph,
    detached,
    in_function_forward,
    is_below_autograd,
    node_of,
    writes_to,
)

# A view operator, its arguments after the tensor, and which of its results is meant.
Step = tuple[Any, tuple[Any, ...], dict[str, Any], int | None]
ALONE, ALIASED = "alone", "aliased"


class Memory:
    """What a tensor and its views share. It keeps none of them alive."""

    __slots__ = "__weakref__", "form", "graph_input", "rows", "users", "writes"

    def __init__(self, root: Proxy) -> None:
        self.form, self.users, self.writes = root.form, [weakref.ref(root)], 0
        self.graph_input: str | None = None  # ALONE or ALIASED, while a graph is traced
        self.rows = detached(root.rows) if root.rows.requires_grad else root.rows


def memory_of(x: Proxy) -> Memory:
    if x.memory is None:
        x.memory = Memory(x)
    return x.memory


def as_alias(view: Proxy, x: Proxy, shares_history: bool) -> Proxy:
    view.memory = memory = x.memory or memory_of(x)
    if shares_history:
        view.line = x.line = x.line or object()
    users = memory.users
    users.append(weakref.ref(view))
    if not len(users) % 256:
        users[:] = [user for user in users if user() is not None]
    return view


def note_write(x: Proxy, rows: Tensor, through: Proxy | None = None) -> None:
    """Call this after a write to `rows`, which are `local(x)`, or `through` a gathered view."""
    recipes.discard()
    memory_of(x).writes += 1
    if memory_of(x).graph_input == ALIASED:  # The compiler would take its aliases for copies.
        break_graph("a write to a split tensor that has views outside the graph")
    x.form.ranks.has_writing_graph |= memory_of(x).graph_input == ALONE
    is_recorded = torch.is_grad_enabled() and rows.requires_grad
    with DisableTorchFunctionSubclass():
        written = base_of(x if through is None else through)
        doubt = Doubt(written, node_of(written), written.rows)
        renewed = [user for user in _relatives(x) if is_recorded and _follows(user, x, rows)]
        for user in users_of(memory_of(x)):
            if is_below_autograd():
                increment_version(user.rows)
            if any(user is other for other in renewed):
                relink(user)
            elif not (is_below_autograd() and base_of(user) is written):
                increment_version(user)
        if is_recorded or _is_foreign_code():
            known = {id(base_of(user)) for user in (written, *renewed)}
            others = [y for y in _relatives(x) if id(base_of(y)) not in known and y.origin is None]
            for user in others:
                user.doubt = user.doubt or doubt
            if others:
                written.doubt = written.doubt or doubt._replace(written=None)


def has_aliases(x: Proxy) -> bool:
    return x.memory is not None and len(users_of(memory_of(x))) > 1


def users_of(memory: Memory) -> list[Proxy]:
    return [user for ref in memory.users if (user := ref()) is not None]


def _relatives(x: Proxy) -> list[Proxy]:
    return (
        [x] if x.line is None else [user for user in users_of(memory_of(x)) if user.line is x.line]
    )


def _follows(user: Proxy, x: Proxy, rows: Tensor) -> bool:
    """Whether the history of its rows has the write to those of `x`."""
    is_current = not user.requires_grad or user.link is user.grad_fn
    return user is x or (is_current and base_of(user.rows) is base_of(rows))


def _is_foreign_code() -> bool:
    """Whether autograd may be recording what runs now, in a node that is not ours."""
    return is_below_autograd() or in_function_forward()


class Doubt(NamedTuple):
    """A write to an alias, which autograd may have recorded for that alias alone."""

    written: Proxy | None  # None on that alias itself
    node: Any  # its grad_fn before that
    rows: Tensor

    def settle(self, x: Proxy) -> None:
        written = x if self.written is None else self.written
        was_recorded = node_of(written) is not self.node
        if _is_foreign_code():
            if was_recorded and written is not x:
                raise _lost_track()
        elif not was_recorded:
            x.doubt = None
        elif torch.is_grad_enabled():
            self._record(written)
            if x.doubt is not None:
                raise _lost_track()

    def _record(self, written: Proxy) -> None:
        """As a copy, of the values that are there already."""
        written.doubt = None
        if written.origin is not None:
            return
        self.rows.copy_(local(written))
        written.rows = self.rows
        for user in _relatives(written):
            if base_of(user) is user and base_of(user.rows) is base_of(self.rows):
                linked(user).doubt = None
        for user in _relatives(written):
            user.doubt = base_of(user).doubt


class Exported(NamedTuple):
    """A gathered copy that NumPy has, and may write to. It takes the place of a Doubt."""

    rows: Tensor
    cut: Cut
    copy: Tensor
    seen: Tensor  # its bytes when last looked at
    array: "weakref.ref[Any]"

    def settle(self, x: Proxy) -> None:
        if not torch.equal(now := _bytes_of(self.copy), self.seen):
            self.seen.copy_(now)
            self.rows.data.copy_(own(self.copy, self.cut.dim, self.cut.runs, self.cut.ranks.rank))
            memory_of(x).writes += 1
        if self.array() is None:
            x.doubt = None


def as_array(x: Sharded) -> Any:
    copy = in_order(joined(local(x), x.cut), memory_order(x))
    array = copy.numpy()
    exported = Exported(x.rows, x.cut, copy, _bytes_of(copy).clone(), weakref.ref(array))
    for user in users_of(memory_of(x)):
        user.doubt = user.doubt or exported
    return array


def _bytes_of(x: Tensor) -> Tensor:
    return x.flatten().view(torch.uint8)


class Origin(NamedTuple):
    """How a view that no cut describes is made from a gathered copy of `source`."""

    source: Sharded
    steps: Sequence[Step]
    seen: object  # the writes to the source when it was gathered

    def gather(self) -> tuple[Tensor, Tensor]:
        """The copy, and the view of it."""
        source = self.source
        view = copy = in_order(joined(local(source), source.cut), memory_order(source))
        for func, args, kwargs, index in self.steps:
            view = func(view, *args, **kwargs)
            view = view if index is None else view[index]
        return copy, view

    def refresh(self, x: Proxy) -> None:
        if (now := writes_of(self.source)) == self.seen and now is not None:
            return
        x.origin = self._replace(seen=now)
        if x._base is not None or (x.requires_grad and not has_own_node(x)):
            with torch.no_grad():
                x.rows, x.link = self.gather()[1], None
        elif self.source.requires_grad and _is_foreign_code():
            raise _lost_track()  # That code has already taken the view's old history.
        else:
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
                x.rows = self.gather()[1]
                linked(x)


def _lost_track() -> ValueError:
    return ValueError(
        "a split tensor and a view of it are changed in place, and one of them goes through a "
        "Function, TorchScript or a compiled graph, which seqweave cannot follow in training. "
        "Change a clone"
    )


def writes_of(x: Proxy) -> tuple[int, int | None] | None:
    """None if unknown: compiled code counts only in versions, and inference tensors have none."""
    with DisableTorchFunctionSubclass():
        version = writes_to(x)
    if version is None and x.form.ranks.has_writing_graph:
        return None
    return memory_of(x).writes, version


def was_written(x: Proxy) -> bool:
    """True if unknown."""
    return (writes := writes_of(x)) is None or any(writes)
