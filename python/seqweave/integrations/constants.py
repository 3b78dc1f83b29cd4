"""Scales, switches and tables in a model's plain attributes, which ranks must share as weights."""

import inspect
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, NoneType
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.fingerprint import GENERATORS
from seqweave.torch_private import writes_to

Values = dict[tuple[int, str], Any]  # by the id of the object that holds it, and its name

PLAIN_VALUES = frozenset({float, int, bool, str, NoneType})
_EACH_RANKS_OWN = "rank", "device"  # as words in a name


class Constants:
    """Those that a layer or its processor came with, and that no forward has changed since.

    The others, such as a loss or a timing, may rightly be each rank's own. So may an integer or a
    text that no forward reads, such as a count of steps or a path.
    """

    def __init__(self) -> None:
        self._tables: dict[int, dict[str, Any]] = {}
        self._places: list[tuple[int, str]] = []

    def read(self, modules: list[nn.Module]) -> Values:
        tables = {id(module): module.__dict__ for module in modules}
        processors = [table["processor"] for table in tables.values() if "processor" in table]
        tables |= {id(x): getattr(x, "__dict__", {}) for x in processors}
        if tables.keys() != self._tables.keys():
            kept = set(self._places)
            read = frozenset().union(*map(_names_read, {*map(type, [*modules, *processors])}))
            self._places = [
                (holder, name)
                for holder, table in tables.items()
                for name, x in table.items()
                if (holder not in self._tables or (holder, name) in kept)
                and not name.startswith("_")
                and (_is_constant(x) or (name in read and _is_switch(name, x)))
            ]
        self._tables = tables
        return self.again()

    def again(self) -> Values:
        """Of the same modules."""
        return {place: self._tables[place[0]].get(place[1]) for place in self._places}

    def keep(self, places: Collection[tuple[int, str]]) -> None:
        self._places = [place for place in self._places if place in places]


def stamps(values: Values) -> Values:
    """Equal before and after a forward for those that it has left alone."""
    return {place: x if type(x) in PLAIN_VALUES else _stamp(x) for place, x in values.items()}


def names_of(places: Collection[tuple[int, str]], model: nn.Module) -> dict[tuple[int, str], str]:
    paths = dict(_holders(model))
    return {place: f"{paths[place[0]]}.{place[1]}".lstrip(".") for place in places}


def _holders(model: nn.Module) -> Iterator[tuple[int, str]]:
    for path, module in model.named_modules():
        yield id(module), path
        if "processor" in vars(module):
            yield id(module.processor), f"{path}.processor"


def _stamp(x: Any) -> object:
    if isinstance(x, Tensor):
        return id(x), writes_to(x)
    if isinstance(x, list | tuple):
        return [*map(_stamp, x)]
    return x if isinstance(x, float | int | str) else id(x)


def _is_constant(x: Any) -> bool:
    if type(x) in (list, tuple):
        return bool(x) and all(type(item) is float for item in x)
    return isinstance(x, (float, *GENERATORS)) or (type(x) is Tensor and not x.requires_grad)


def _is_switch(name: str, x: Any) -> bool:
    items = x if type(x) in (list, tuple) else [x]
    # An empty one is often state that a rank will fill by itself.
    is_plain = x is not None and bool(items) and {*map(type, items)} <= PLAIN_VALUES
    return is_plain and name != "training" and {*name.split("_")}.isdisjoint(_EACH_RANKS_OWN)


@lru_cache(maxsize=1024)
def _names_read(kind: type) -> frozenset[str]:
    """By a call of such an object, in the methods and properties that its class has."""
    tables = [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]
    names: set[str] = set()
    new = {"forward", "__call__"}
    while new:
        names |= new
        members = (table[name] for table in tables for name in new & table.keys())
        methods = (x.fget if isinstance(x, property) else x for x in members)
        functions = (inspect.unwrap(x) for x in methods if isinstance(x, FunctionType))
        codes = (x.__code__ for x in functions if isinstance(x, FunctionType))
        new = {name for code in codes for name in names_in(code)} - names
    return frozenset(names)


def names_in(code: CodeType) -> Iterator[str]:
    """The attributes and globals that it, or a function inside it, names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
