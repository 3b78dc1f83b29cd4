"""Patches that stay right while other libraries change, wrap and copy the model around them."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import nn

from seqweave.integrations.checkpoints import CHECKPOINTERS
from seqweave.integrations.common import Split
from seqweave.integrations.installed import unwrap
from seqweave.integrations.settings import Survey, attributes
from seqweave.torch_private import children_of, forward_hooks_on


class Patch:
    """The owner of a hook or replaced method on a part of `model`. Does nothing once retired.

    A retired one can still be called: from inside a hook that another library has put round it, or
    in a copy of that part alone, such as PEFT makes for `modules_to_save`.
    """

    model: nn.Module | None
    original: Any = None  # the method that it replaces

    def __init__(self, model: nn.Module, split: Split) -> None:
        self.model, self.split = model, split
        split.on_undo(self._retire)

    def replace(self, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
        self.original = self.beneath(getattr(module, name), self.split)
        self.split.set_attribute(module, name, method)

    @staticmethod
    def beneath(method: Any, split: Split | None = None) -> Any:
        """What `method` stands for, past any patches but the live ones of `split`."""
        while isinstance(owner := getattr(method, "__self__", None), Patch):
            if owner.model is not None and owner.split is split:
                break
            method = owner.original
        return method

    def _retire(self) -> None:
        self.__dict__ = self._retired()

    def _retired(self) -> dict[str, Any]:
        return {"model": None, "original": self.original}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        twin = memo[id(self)] = object.__new__(type(self))
        with_model = self.model is not None and id(self.model) in memo
        state = vars(self) if with_model else self._retired()
        vars(twin).update(copy.deepcopy(state, memo))
        return twin


class Watch:
    """Runs `install` again whenever the model's layers, processors or hooks have changed.

    Loading an adapter replaces layers, and removing an offloading hook or a cache puts back the
    `forward` that it once found, which need not be ours.
    """

    def __init__(self, model: nn.Module, split: Split, install: Callable[[Split], None]) -> None:
        self._model, self._install = model, install
        self._owner, self._split = split, split.branch()
        self._seen: object = None

    def refresh(self) -> Survey:
        survey = self._owner.survey(self._model)
        if self._seen != _look(survey):
            self._seen = None
            self._split.undo()
            self._install(self._split)
            survey = self._owner.survey(self._model)
            self._seen = _look(survey)
        return survey

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": None}


def _look(survey: Survey) -> object:
    parts, kinds, processors = survey.ask(_parts)
    return parts, [kind.forward for kind in kinds], [kind.__call__ for kind in processors]


def _parts(modules: list[nn.Module]) -> tuple[list[Any], list[Any], list[Any]]:
    """What may change in the modules, then their classes and their processors'."""
    parts = [
        (
            *children_of(module).values(),
            type(module),
            forward_hooks_on(module),
            *map(vars(module).get, ("processor", *CHECKPOINTERS)),
            # Model offloading gives the root a new forward for every video.
            None if module is modules[0] else vars(module).get("forward"),
        )
        for module in modules
    ]
    processors = filter(callable, attributes(modules, "processor"))
    return parts, [*dict.fromkeys(map(type, modules))], [*dict.fromkeys(map(type, processors))]


class Arguments:
    """Turns a module's positional and keyword arguments into one dict, and back."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._names = {p.name for p in parameters}
        self._open = any(p.kind is p.VAR_KEYWORD for p in parameters)

    @classmethod
    def of(cls, module: nn.Module) -> "Arguments":
        return cls(type(unwrap(module)).forward)

    def accepts(self, name: str) -> bool:
        return self._open or name in self._names

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self._keys(len(args))
        return {**{names[index]: value for index, value in enumerate(args)}, **kwargs}

    def passed(self, named: Mapping[str, Any], count: int) -> tuple[Any, dict[str, Any]]:
        """The first `count` by position again, where other hooks expect to find them."""
        names = self._keys(count)
        rest = {name: value for name, value in named.items() if name not in names}
        return tuple(named[name] for name in names), rest

    def _keys(self, count: int) -> list[str]:
        known = self._positional[:count]
        return known + [f"args[{index}]" for index in range(len(known), count)]


@contextmanager
def holding(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    previous = getattr(target, name)
    try:
        setattr(target, name, value)
        yield
    finally:
        setattr(target, name, previous)


def package_of(value: Any) -> str:
    """Where it was defined. A function's `__module__` may be a copy of the one that it wraps."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]


def find(model: nn.Module, pattern: str, must_exist: bool = True) -> list[nn.Module]:
    """The modules that `pattern` names, whichever of their parents are wrapped."""
    found, is_empty = [model], False
    for part in pattern.split(".") if pattern else ():
        found = [child for parent in found for child in _children(unwrap(parent), part)]
        if not found:
            break
        is_empty = all(isinstance(module, nn.ModuleList) and not module for module in found)
    # A configuration may have no layers of one kind.
    if must_exist and not found and not (is_empty and part == "*"):
        raise ValueError(f"the plan names {pattern!r}, but {type(model).__name__} has no such part")
    return found


def _children(parent: nn.Module, name: str) -> Iterator[nn.Module]:
    return (m for key, m in children_of(parent).items() if m is not None and name in ("*", key))
