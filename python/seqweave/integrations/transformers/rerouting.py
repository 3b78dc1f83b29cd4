"""Redirects the functions that a model's code calls by name, for one thread and one block.

transformers has no registry for them as it has for attention. Outside such a block its modules are
untouched, and inside one, other threads still reach the functions as they were.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from seqweave.torch_private import uncompiled

Route = Callable[..., Any]  # gets the function that it replaces, then that function's arguments

_LOCK = threading.Lock()


class Calls(NamedTuple):
    source: ModuleType  # where a layer looks its functions up
    functions: frozenset[str]


def calls_among(module: nn.Module, names: frozenset[str]) -> Calls | None:
    """None unless its class is, or extends, one of transformers' whose forward calls some."""
    layer: type = type(module)
    return _calls_in(layer, names)


@cache
def _calls_in(layer: type, names: frozenset[str]) -> Calls | None:
    for base in layer.__mro__:
        code = getattr(inspect.unwrap(vars(base).get("forward", len)), "__code__", None)
        functions = names.intersection(code.co_names if code else ())
        if functions and base.__module__.startswith("transformers."):
            return Calls(sys.modules[base.__module__], functions)
    return None


def source_of(module: nn.Module) -> ModuleType:
    return sys.modules[inspect.unwrap(type(module).forward).__module__]


class _Junction:
    """Stands in a function's place while any thread redirects it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.users = 0
        self.route: ContextVar[Route | None] = ContextVar("route", default=None)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        route = self.route.get()
        if route is None:
            return self.function(*args, **kwargs)
        return route(self.function, *args, **kwargs)


@contextmanager
def rerouted(source: ModuleType, routes: Mapping[str, Route]) -> Iterator[None]:
    """Names that `source` lacks are passed over."""
    names = vars(source)
    taken = {}
    with _LOCK:
        for name in routes.keys() & names.keys():
            if not isinstance(names[name], _Junction):
                names[name] = _Junction(names[name])
            junction = names[name]
            junction.users += 1
            taken[name] = junction, junction.route.set(routes[name])
    try:
        yield
    finally:
        with _LOCK:
            for name, (junction, token) in taken.items():
                junction.route.reset(token)
                junction.users -= 1
                if not junction.users:
                    names[name] = junction.function
