"""Scales and tables that a model keeps in plain attributes, which ranks must share as weights."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.fingerprint import GENERATORS
from seqweave.torch_private import writes_to

Values = dict[tuple[int, str], Any]  # by the id of the object that holds it, and its name


class Constants:
    """Those that a layer or its processor came with, and that no forward has changed since.

    The others, such as a loss or a timing, may rightly be each rank's own. So may integers.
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
            self._places = [
                (holder, name)
                for holder, table in tables.items()
                for name, x in table.items()
                if (holder not in self._tables or (holder, name) in kept)
                and not name.startswith("_")
                and _is_constant(x)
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
    return {place: x if type(x) is float else _stamp(x) for place, x in values.items()}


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
    return (
        [*map(_stamp, x)] if isinstance(x, list | tuple) else x if isinstance(x, float) else id(x)
    )


def _is_constant(x: Any) -> bool:
    if type(x) in (list, tuple):
        return bool(x) and all(type(item) is float for item in x)
    return isinstance(x, (float, *GENERATORS)) or (type(x) is Tensor and not x.requires_grad)
