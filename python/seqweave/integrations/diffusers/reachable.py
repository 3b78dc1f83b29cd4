"""Every place in which a denoiser's code could keep something from one pass to the next.

The search starts at the model and follows attributes, containers, classes, hooks, closures, and the
globals that a function names. A reading of the places is a list of the objects in each.
"""

import array
import enum
import functools
import gc
import math
import numbers
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from seqweave.integrations.constants import names_in
from seqweave.integrations.fingerprint import GENERATORS, fingerprints, number_of
from seqweave.integrations.samples import Samples
from seqweave.torch_private import (
    code_around_modules,
    own_parameters,
    tables_in_forward,
    writes_to,
)

# What these keep changes no result, or, for diffusers' hooks, is dealt with by cache context. The
# search goes through them only to the code that they call.
_MACHINERY = (
    *("torch", "seqweave", "seqweave_ops", "diffusers.hooks", "accelerate", "huggingface_hub"),
    *("numpy", "einops", "triton", "torchao", "bitsandbytes"),
    *("logging", "io", "_io", "os", "re", "typing"),
)
# Their models are searched, but not their loaders and other methods that no pass calls.
_LIBRARIES = "diffusers", "transformers", "peft"
_VALUES = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)
_MODULE_TABLES = frozenset(vars(nn.Module()))
_CACHED_FUNCTION = type(functools.cache(id))


class Reading(NamedTuple):
    contents: list[list[Any]]  # of each place
    tensors: Callable[[], int]  # a digest of their values, for writes that torch does not count


class Reachable:
    def __init__(self, model: nn.Module) -> None:
        self._readers: list[Callable[[], list[Any]]] = []
        self._owners: list[str] = []  # for messages
        self._tensors: list[Tensor] = []
        self._code: list[tuple[str, int]] = []
        seen: dict[int, object] = {}
        queue: list[tuple[Any, str]] = [(x, "a global hook") for x in code_around_modules()]
        queue.append((model, ""))
        while queue:
            x, owner = queue.pop()
            if id(x) not in seen and not issubclass(type(x), _VALUES):
                seen[id(x)], self._owner = x, _name_of(x) or owner
                queue += [(item, self._owner) for item in self._visit(x)]
        self._owner = "a tensor"
        self._watch(partial(_counts, self._tensors))
        self._sampled = [x for x in self._tensors if _is_dense(x)]
        self.code = number_of(sorted(self._code))  # changes when other code is put in

    def read(self) -> Reading:
        with torch.no_grad():
            return Reading(
                [read() for read in self._readers], Samples(self._sampled).digest_later()
            )

    def change(self, before: Reading, after: Reading) -> str | None:
        """Where something has changed, if anywhere."""
        old, new = before.contents, after.contents
        same_lengths = list(map(len, old)) == list(map(len, new))
        if not (same_lengths and all(map(is_, chain(*old), chain(*new)))):
            for owner, was, now in zip(self._owners, old, new, strict=True):
                if not _are_alike(was, now):
                    return owner
        return None if before.tensors() == after.tensors() else "a tensor"

    def _watch(self, read: Callable[[], list[Any]]) -> list[Any]:
        self._readers.append(read)
        self._owners.append(self._owner)
        return read()

    def _watch_values(self, table: Any) -> list[Any]:
        return self._watch(partial(list, table.values()))

    def _visit(self, x: Any) -> Iterable[Any]:
        """Watch `x` if it can change, and give what it leads to."""
        kind = type(x)
        if issubclass(kind, nn.Module):
            return self._visit_module(x)
        if issubclass(kind, Tensor):
            self._tensors.append(x)
            return [part for part in vars(x).values() if isinstance(part, Tensor)]
        if issubclass(kind, type):
            return self._visit_class(x)
        if kind is types.FunctionType:
            return self._visit_function(x)
        if kind is _CACHED_FUNCTION:  # Its own order changes with every hit.
            return gc.get_referents(x) if _is_foreign(x.__wrapped__) else [x.__wrapped__]
        if kind in (tuple, frozenset, types.MethodType):
            return gc.get_referents(x)
        if kind in (types.CodeType, types.FrameType) or issubclass(kind, types.ModuleType):
            return ()
        if issubclass(kind, weakref.ref):
            return [x()]
        if kind is ContextVar:
            return self._watch(lambda: [x.get(None)])
        if issubclass(kind, GENERATORS):
            return self._watch(lambda: [*fingerprints({"": x}).values()])
        if issubclass(kind, np.ndarray | bytearray | array.array):
            return self._watch(lambda: [zlib.crc32(np.asarray(x).tobytes())])
        attributes = _attributes(x)
        if _is_in(kind.__module__, _MACHINERY):
            return filter(callable, attributes.values())
        if issubclass(kind, Iterator):  # There is no telling how far it has got.
            return self._watch(lambda: [object()])
        return self._watch(partial(gc.get_referents, x))

    def _visit_module(self, module: nn.Module) -> list[Any]:
        self._watch_values(vars(module))
        found = [x for name, x in vars(module).items() if name not in _MODULE_TABLES]
        for table in tables_in_forward(module):
            found += self._watch_values(table)
        # Offloading and FSDP swap the weights in every pass, so only writes to them count.
        weights = (x for x in own_parameters(module).values() if type(x) is nn.Parameter)
        return [type(module), *found, *weights]

    def _visit_class(self, kind: type) -> list[Any]:
        if _is_in(kind.__module__, _MACHINERY) or _is_standard(kind.__module__):
            # Someone may have put a forward of their own into it.
            return [*map(vars(kind).get, ("forward", "__call__")), *kind.__bases__]
        self._watch_values(vars(kind))
        members = (
            x
            for name, x in vars(kind).items()
            if name in ("forward", "__call__") or _code_in(x) is None or _is_foreign(x)
        )
        return [*members, *kind.__bases__]

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        cells, home = function.__closure__ or (), _home(function)
        if _is_in(home, _MACHINERY) or _is_standard(home):
            return [x for x in gc.get_referents(*cells) if not isinstance(x, dict | list | set)]
        if _is_foreign(function):
            self._code.append((function.__code__.co_filename, function.__code__.co_firstlineno))
        found = [function.__defaults__, function.__kwdefaults__, vars(function)]
        found += self._watch(partial(gc.get_referents, *cells))
        names = sorted(set(names_in(function.__code__)))
        found += self._watch(partial(_look_up, function.__globals__, names))
        # It may name them as attributes of a module, which it may import as it runs.
        modules = [*filter(_is_module, found), *filter(_is_module, map(sys.modules.get, names))]
        for module in modules:
            place = vars(module).get("__name__")
            if _is_in(place, _MACHINERY) or _is_standard(place):
                values = [x for x in _look_up(vars(module), names) if callable(x) or _is_module(x)]
            else:
                values = self._watch(partial(_look_up, vars(module), names))
            modules += [x for x in values if _is_module(x) and x not in modules]
            found += values
        return found


def _are_alike(was: list[Any], now: list[Any]) -> bool:
    if len(was) == len(now) and all(map(is_, was, now)):
        return True
    # A split model puts its own patches back whenever its layers have changed.
    was, now = ([x for x in items if not _is_machinery(x)] for items in (was, now))
    return len(was) == len(now) and all(map(_is_alike, was, now))


def _is_alike(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float):  # PEFT multiplies its scales before a pass, and divides them after.
        return math.isclose(a, b, rel_tol=1e-12)
    if isinstance(a, tuple):
        return _are_alike(list(a), list(b))
    if type(a) is Tensor and (a.shape, a.dtype) == (b.shape, b.dtype):  # as when it is offloaded
        if _is_dense(a) and _is_dense(b):
            return torch.equal(a.to(b.device), b)
        return bool(a.is_meta and b.is_meta)
    return isinstance(a, _VALUES) and a == b


def _is_dense(x: Tensor) -> bool:
    is_odd = x.is_meta or x.is_nested or x.is_quantized
    return type(x) is Tensor and x.layout is torch.strided and not is_odd


def _counts(tensors: list[Tensor]) -> list[int]:
    return [sum(filter(None, map(writes_to, tensors)))]


def _look_up(table: dict[str, Any], names: list[str]) -> list[Any]:
    return list(map(table.get, names))


def _attributes(x: object) -> dict[str, Any]:
    """Python makes an object's dict when first asked for it, which must not pass for a change."""
    with suppress(AttributeError, TypeError):
        return dict(object.__getattribute__(x, "__dict__"))
    return {}


def _code_in(x: Any) -> types.FunctionType | None:
    if isinstance(x, partial):
        return _code_in(x.func)
    if isinstance(x, types.MethodType | classmethod | staticmethod):
        return _code_in(x.__func__)
    if isinstance(x, property):
        return _code_in(x.fget)
    return x if isinstance(x, types.FunctionType) else None


def _home(x: Any) -> str:
    """The module of the function in `x`. Not `__module__`, which functools.wraps overwrites."""
    function = _code_in(x)
    return "" if function is None else function.__globals__.get("__name__", "")


def _is_machinery(x: Any) -> bool:
    return _is_in(_home(x), _MACHINERY)


def _is_foreign(x: Any) -> bool:
    home = _home(x)
    return not (_is_in(home, _MACHINERY) or _is_in(home, _LIBRARIES) or _is_standard(home))


@functools.cache
def _is_in(module: object, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _is_module(x: object) -> bool:
    return issubclass(type(x), types.ModuleType)


def _name_of(x: Any) -> str | None:
    if issubclass(type(x), type | types.FunctionType):
        return str(x.__qualname__)
    return None if _is_standard(type(x).__module__) else type(x).__name__
