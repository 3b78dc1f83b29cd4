"""Which code in a model is foreign: not defined by the libraries that the model is built from."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from seqweave.integrations.checkpoints import CHECKPOINTERS
from seqweave.integrations.patching import Patch, package_of
from seqweave.integrations.transformers.private import LOSS_FUNCTION, accelerate_hooks
from seqweave.integrations.transformers.scans import calls_of
from seqweave.torch_private import CALL, children_of, gradient_hooks, hook_tables, own_parameters

_LIBRARIES = sys.stdlib_module_names | {
    "accelerate",
    "deepspeed",
    "huggingface_hub",
    "kernels",
    "peft",
    "seqweave",
    "torch",
    "transformers",
    "transformers_modules",  # a checkpoint's own modelling code
    "trl",
}


class Origins(NamedTuple):
    """What some modules are made of, just before a forward."""

    parts: list[object]  # whose change calls for another rehearsal
    foreign: dict[nn.Module, object]  # each module whose forward has foreign code, and that code
    hooked: set[nn.Module]  # those with foreign hooks
    watched: set[nn.Module]  # those with foreign hooks on their weights' gradients


def origins_of(
    root: nn.Module, forward: object, is_leaf: Callable[[nn.Module], bool] | None = None
) -> Origins:
    """Of `root`, for which `forward` will run."""
    found = Origins([], {}, set(), set())
    classes: dict[type, _Class] = {}
    are_all_hooked = has_foreign_hooks(None)

    def visit(module: nn.Module, caller: nn.Module) -> None:
        kind, attributes = type(module), vars(module)
        if kind not in classes:
            classes[kind] = _Class.of(module)
        code = classes[kind]
        own = {x: attributes[x] for x in code.names & attributes.keys() if callable(attributes[x])}
        if module is root:
            own["forward"] = forward
        added = *map(own.get, sorted(own)), *accelerate_hooks(module)
        foreign = code.foreign or (added and _first(*added))
        if foreign and package_of(kind) != "kernels":  # whose modules are slots for it
            found.foreign[module] = foreign
        foreign = code.foreign_call or (CALL in attributes and foreign_code(attributes[CALL]))
        if foreign and module is not root:
            found.foreign[caller] = foreign  # Only the caller's code lies round it.
        if are_all_hooked or has_foreign_hooks(module):
            found.hooked.add(module)
        found.parts.append(module)
        for weight in own_parameters(module).values():  # Quantizing may change only their type.
            if weight is not None and type(weight) is not nn.Parameter:
                found.parts.extend(filter(foreign_code, [type(weight)]))
            elif weight is not None and any(map(foreign_code, gradient_hooks(weight).values())):
                found.watched.add(module)
        for child in () if is_leaf and is_leaf(module) else children_of(module).values():
            if child is not None:
                visit(child, caller if is_container(module) else module)

    visit(root, root)
    found.parts.extend(found.foreign.items())
    return found


def origins_of_head(model: Any, forward: object, decoder: nn.Module) -> Origins:
    """Of all that lies between the decoder's output and the loss. Towers beside it do not."""
    found = origins_of(model, forward, partial(_is_beside, decoder))
    found.hooked.discard(model)  # Those lie outside its forward, where all is whole.
    if loss := foreign_code(vars(model).get(LOSS_FUNCTION)):
        found.foreign[model] = loss
    found.parts.append(vars(model).get(LOSS_FUNCTION))
    return found


def foreign_code(value: Any) -> object | None:
    """The first foreign code that calling `value` would run, past the libraries' wrappers."""
    for layer in _layers(value, set()):
        if package_of(layer) not in _LIBRARIES:
            return getattr(layer, "__code__", layer if isinstance(layer, type) else type(layer))
    return None


def is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _is_beside(decoder: nn.Module, module: nn.Module) -> bool:
    """The decoder counts too, by what lies round its forward."""
    is_model = isinstance(module, PreTrainedModel)
    return module is decoder or (is_model and decoder not in module.modules())


def _first(*values: object) -> object | None:
    return next(filter(None, map(foreign_code, values)), None)


def has_foreign_hooks(module: nn.Module | None) -> bool:
    tables = hook_tables(module)
    return any(tables) and _first(*(hook for x in tables for hook in x.values())) is not None


def _layers(value: Any, seen: set[int]) -> Iterator[Any]:
    if value is None or id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any]
    if isinstance(value, partial):
        bound = *value.args, *value.keywords.values()
        inner = [value.func, *(x for x in bound if callable(x) and not isinstance(x, nn.Module))]
    elif isinstance(value, MethodType):
        owner = value.__self__
        inner = [owner.original if isinstance(owner, Patch) else value.__func__]
    else:
        yield value
        inner = [] if hasattr(value, "__wrapped__") else [*_enclosed(value)]
    if not isinstance(value, MethodType):
        inner.append(getattr(value, "__wrapped__", None))
    for each in inner:
        yield from _layers(each, seen)


def _enclosed(function: object) -> Iterator[Any]:
    for cell in function.__closure__ or () if isinstance(function, FunctionType) else ():
        try:
            if isinstance(cell.cell_contents, FunctionType | MethodType | partial):
                yield cell.cell_contents
        except ValueError:  # It is empty.
            continue


class _Class:
    """A class's forward, with the methods and the functions of its own file that it names."""

    @staticmethod
    def of(module: nn.Module) -> "_Class":
        known = _known.get(type(module))
        if known is None or any(table.get(name) is not x for table, name, x in known._entries):
            known = _known[type(module)] = _Class(module)
        return known

    def __init__(self, module: nn.Module) -> None:
        self._bases = [vars(base) for base in type(module).__mro__ if base not in nn.Module.__mro__]
        self._entries: list[tuple[Any, str, object]] = []
        self._has_kernels = calls_of(module) is not None  # which the scans run, whoever wrote them
        self.names: set[str] = set()  # that an instance may give a function of its own
        self.foreign: object = type(module) if isinstance(module, torch.jit.ScriptModule) else None
        self.foreign_call = foreign_code(type(module).__call__)
        self._entries += [(table, "__call__", table.get("__call__")) for table in self._bases]
        self._follow("forward", None)

    def _follow(self, name: str, file: dict[str, Any] | None) -> None:
        if name in self.names or name in CHECKPOINTERS:
            return
        self.names.add(name)
        tables = [*self._bases, *([file] if file else [])]
        if not any(_is_function(table.get(name)) for table in tables):
            return
        for table in tables:
            self._entries.append((table, name, value := table.get(name)))
            if not _is_function(value):
                continue
            self.foreign = self.foreign or foreign_code(value)
            for function in _layers(value, set()):
                home = getattr(function, "__globals__", None)
                if home is not None and (table is not file or home is file):
                    is_open = package_of(function) == "transformers" and not self._has_kernels
                    for used in function.__code__.co_names:
                        self._follow(used, home if is_open else None)


_known: dict[type, _Class] = {}


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)
