"""What torch.compile needs of a proxy: the plain tensors in it, and the rest as constants.

The compiler runs the rules themselves on fake rows, so its graphs hold only what they did.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.compiling import only_inlined
from seqweave.sharded import runs
from seqweave.sharded.aliases import (
    ALIASED,
    ALONE,
    Memory,
    as_alias,
    has_aliases,
    memory_of,
    users_of,
)
from seqweave.sharded.history import cut_like, fresh_from_graphs, gathered, local, tie_outputs
from seqweave.sharded.proxy import Proxy, form_of, wrapped
from seqweave.sharded.ranks import BY_KEY, Cut
from seqweave.sharded.runs import EVERY, Runs
from seqweave.torch_private import (
    DisableTorchFunctionSubclass,
    detached,
    in_function_forward,
    is_tracing,
    tell_compiler,
)

_UNITS = 1, 2, 4, 8, 16, 32, 64, 128, 256
_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()  # by storage


class _Spec(NamedTuple):
    """A cut. An even one leaves out the length, so that one graph serves all lengths."""

    key: str
    dim: int | None = None
    fixed: Runs = ()
    unit: int = 0
    lead: int = 0  # rows that every rank holds
    trail: int = 0
    is_aliased: bool = False

    @staticmethod
    def of(x: Proxy) -> "_Spec":
        cut, key = x.form.cut, x.form.ranks.key
        if cut is None:
            return _Spec(key)
        lead, trail = (int(n) if owner == EVERY else 0 for n, owner in (cut.runs[0], cut.runs[-1]))
        for unit in _UNITS:
            spec = _Spec(key, cut.dim, (), unit, lead, trail)
            if runs.are_equal(spec.runs_for(x.shape[cut.dim]), cut.runs):
                return spec
        return _Spec(key, cut.dim, tuple((int(n), owner) for n, owner in cut.runs))

    def runs_for(self, length: int) -> Runs:
        if not self.unit:
            return self.fixed
        middle = runs.even(length - self.lead - self.trail, BY_KEY[self.key].size, self.unit)
        return (*[(self.lead, EVERY)][: self.lead], *middle, *[(self.trail, EVERY)][: self.trail])

    def cut_for(self, shape: Any) -> Cut | None:
        if self.dim is None:
            return None
        return Cut(self.dim, self.runs_for(shape[self.dim]), BY_KEY[self.key])


def _stored(x: Proxy) -> Tensor:
    """The rows with no history, as one object each time."""
    rows = x.rows
    if not rows.requires_grad:
        return rows
    if vars(x).get("detached", (None,))[0] is not rows:
        vars(x)["detached"] = rows, detached(rows)
    return vars(x)["detached"][1]


def _store(x: Proxy, rows: Tensor) -> None:
    x.rows, x.link = rows, None


@only_inlined()
def _flatten(x: Proxy) -> tuple[list[str], Any]:
    if x.doubt is not None:
        with DisableTorchFunctionSubclass():
            x.doubt.settle(x)
    if x.origin is not None:
        with torch.no_grad():
            local(x)
    spec, is_real = _spec_of(x), type(x.rows) is Tensor
    if not is_tracing():
        tie_outputs()
    if is_real:
        _memories[_storage_of(x)] = memory_of(x)
    is_aliased = has_aliases(x) if is_real else memory_of(x).graph_input == ALIASED
    return ["stored"], spec._replace(is_aliased=True) if is_aliased else spec


def _storage_of(x: Proxy) -> int:
    return id(x.rows.untyped_storage())


def _spec_of(x: Proxy) -> _Spec:
    if type(x.rows) is not Tensor:  # Fake, and its lengths may be symbols.
        return _Spec.of(x)
    known = x.form.ranks.forms
    if (spec := known.get(key := (x.form.cut,))) is None:
        spec = known[key] = _Spec.of(x)
    return spec


@only_inlined()
def _unflatten(inner: dict[str, Tensor], spec: _Spec, shape: Any, strides: Any) -> Proxy:
    ranks = BY_KEY[spec.key]
    x = wrapped(inner["stored"], form_of(shape, strides, 0, spec.cut_for(shape), ranks))
    if is_tracing() or type(x.rows) is not Tensor:
        for dim, (length, stored) in enumerate(zip(shape, x.rows.shape, strict=True)):
            if dim != spec.dim:  # The compiler gives each its own symbol, and may fix only one.
                tell_compiler(stored == length)
        memory_of(x).graph_input = ALIASED if spec.is_aliased else ALONE
        return x
    # The compiler gives a view and its base as two tensors that know nothing of each other.
    if (known := _memories.get(_storage_of(x))) and (users := users_of(known)):
        as_alias(x, users[0], shares_history=True)
    else:
        _memories[_storage_of(x)] = memory_of(x)
    if in_function_forward():
        fresh_from_graphs.append(weakref.ref(x))
    return x


def _as_tangent(x: Proxy, spec: _Spec | None, kind: type | None = None) -> Tensor:
    if spec is None:
        return gathered(x)
    return cut_like(x, spec.cut_for(x.shape), x.form.ranks)


def _cache_key(x: Proxy) -> str:
    return repr((type(x).__name__, _spec_of(x), x.form[:2], x.dtype, x.requires_grad))


_MEMBERS = {
    "stored": property(_stored, _store),
    "__tensor_flatten__": _flatten,
    "__tensor_unflatten__": staticmethod(_unflatten),
    "__coerce_same_metadata_as_tangent__": _as_tangent,
    "_stable_hash_for_caching": _cache_key,
}
for name, member in _MEMBERS.items():
    setattr(Proxy, name, member)
