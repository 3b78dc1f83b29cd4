"""What a rule did for a call, kept so that csrc/replay.cpp can do it again with no Python.

A rule takes part by making its calls through `step`. One that makes a tensor in any other way, or
writes to one, leaves no recipe and runs each time.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from seqweave.sharded.proxy import Form, Proxy

_MOST_RECIPES = 4096

# Values are numbered: each operand's plain tensor, then what each step gives.
Place = int
NEW, VIEW, DETACHED, OPERAND, PLAIN = range(5)


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # positional, then by keyword
    keywords: tuple[str, ...] | None
    places: tuple[Place | tuple[Place, ...] | None, ...]  # of those that are tensors, or lists


class Result(NamedTuple):
    kind: int
    place: Place
    form: Form | None
    strides: tuple[int, ...]  # of the rows, for which `form` holds


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    is_tuple: bool
    keyed: object  # The key has these objects' addresses.


class _Unknown(Exception):
    pass


class Recording:
    def __init__(self, operands: Sequence[Tensor]) -> None:
        self.operands = operands
        self.values: list[Any] = [x.rows if isinstance(x, Proxy) else x for x in operands]
        self.steps: list[Step] = []

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = *args, *kwargs.values()
        places = tuple(map(self._places, given))
        constants = tuple(
            _copied(x) if at is None else None for x, at in zip(given, places, strict=True)
        )
        self.steps.append(Step(function, constants, tuple(kwargs) or None, places))
        self.values += result if isinstance(result, tuple) else [result]

    def recipe(self, result: Any, keyed: object) -> Recipe:
        is_tuple = type(result) is tuple
        results = tuple(map(self._result, result if is_tuple else [result]))
        return Recipe(tuple(self.steps), results, is_tuple, keyed)

    def _result(self, x: Any) -> Result:
        for place, operand in enumerate(self.operands):
            if x is operand:
                return Result(OPERAND, place, None, ())
        if not isinstance(x, Proxy):
            return Result(PLAIN, self._place(x), None, ())
        if x.origin is not None:
            raise _Unknown
        kind = NEW if x.memory is None else DETACHED if x.line is None else VIEW
        return Result(kind, self._place(x.rows), x.form, x.rows.stride())

    def _places(self, x: Any) -> Place | tuple[Place, ...] | None:
        if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
            return tuple(map(self._place, x))
        return self._place(x) if isinstance(x, Tensor) else None

    def _place(self, x: Any) -> Place:
        """The last, since a step may give back its operand this time and not the next."""
        for place in reversed(range(len(self.values))):
            if self.values[place] is x:
                return place
        raise _Unknown


def _copied(x: Any) -> Any:
    """The caller may change a list afterwards."""
    if type(x) is dict:
        return {key: _copied(item) for key, item in x.items()}
    return type(x)(map(_copied, x)) if type(x) in (list, tuple) else x


class _State(threading.local):
    def __init__(self) -> None:
        self.recording: Recording | None = None


_state = _State()


def step(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)` on plain tensors."""
    recording = _state.recording
    if recording is None:
        return function(*args, **kwargs)
    _state.recording = None
    result = function(*args, **kwargs)
    try:
        recording.add(function, args, kwargs, result)
    except _Unknown:
        return result
    _state.recording = recording
    return result


def discard() -> None:
    _state.recording = None


def record(run: Callable[[], Any], key: bytes, operands: Sequence[Tensor], keyed: object) -> Any:
    """`run()`, and if all of it was steps, a recipe under `key`."""
    _state.recording = recording = Recording(operands)
    try:
        result = run()
        is_whole = _state.recording is recording
    finally:
        _state.recording = None
    known = next(x for x in operands if isinstance(x, Proxy)).form.ranks.recipes
    if len(known) > _MOST_RECIPES:
        known.clear()
    if is_whole:
        with suppress(_Unknown):
            known[key] = recording.recipe(result, keyed)
    return result
