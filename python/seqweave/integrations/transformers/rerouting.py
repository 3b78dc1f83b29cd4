"""Redirects the functions that a model's code calls by name, for one thread and one block.

transformers has no registry for them as it has for attention. Outside such a block its modules are
untouched, and inside one, other threads still reach the functions as they were.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

Route = Callable[..., Any]  # gets the function that it replaces, then that function's arguments

_LOCK = threading.Lock()


class _Junction:
    """Stands in a function's place while any thread redirects it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.users = 0
        self.route: ContextVar[Route | None] = ContextVar("route", default=None)

    @torch._disable_dynamo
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
