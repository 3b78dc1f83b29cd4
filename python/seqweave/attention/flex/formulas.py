"""A mask_mod or score_mod as it stood at the call.

It runs again in backward, when its closure may hold the next batch's values. So its operators are
recorded once, on scalars, and repeated from then on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqweave.tensors import at_least_fp32
from seqweave.torch_private import tree_map, tree_map_only, without_dispatch_modes, writes_to

_READS_VALUES = frozenset({"__bool__", "__int__", "__index__", "__float__", "item", "tolist"})


class Value(NamedTuple):
    """An argument, an operand or a step's result, by its place among those."""

    kind: int
    place: int


class Constant(NamedTuple):
    """A float as text. The compiler would make a second one a variable, which no kernel takes."""

    text: str


ARGUMENT, OPERAND, RESULT = range(3)


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    result: Any
    operands: tuple[Tensor, ...]

    def __call__(self, *arguments: Tensor) -> Tensor:
        results: list[Tensor] = []
        values = arguments, self.operands, results
        for function, args, kwargs in self.steps:
            named = {name: _filled(x, values) for name, x in kwargs.items()}
            results.append(function(*_filled(args, values), **named))
        result: Tensor = _filled(self.result, values)
        return result

    def with_own_operands(self) -> "Formula":
        return self._replace(operands=tuple(x.clone() for x in self.operands))

    def writes(self) -> list[int | None]:
        return list(map(writes_to, self.operands))


def _filled(x: Any, values: Any) -> Any:
    if isinstance(x, Value):
        return values[x.kind][x.place]
    if isinstance(x, Constant):
        return float(x.text)
    return type(x)([_filled(item, values) for item in x]) if type(x) in (list, tuple) else x


def at(table: Tensor, *indices: Tensor) -> Tensor:
    """`table[indices]`, which would read a scalar index on the host."""
    found: Tensor = torch.ops.aten.index.Tensor(table, list(indices))
    return found


def recorded(name: str, function: Callable[..., Tensor], q: Tensor) -> Formula:
    """`name` is "mask_mod" or "score_mod"."""
    device = q.device
    if not callable(function):
        raise ValueError(f"{name} must be a function, got {type(function).__name__}")
    dtype = q.dtype if q.is_cuda else at_least_fp32(q.dtype)  # as torch shows it a score
    with without_dispatch_modes(), torch.autocast(device.type, enabled=False):
        score = [torch.zeros((), dtype=dtype, device=device)] * (name == "score_mod")
        arguments = [*score, *torch.zeros(4, dtype=torch.int32, device=device)]
        recorder = _Recorder(name, arguments)
        with recorder:
            result = function(*arguments)
    if not isinstance(result, Tensor) or result.dim():
        got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise ValueError(f"{name} must give a tensor with no dimensions, got {got}")
    value = recorder.value_of(result)
    if torch.is_grad_enabled() and result.requires_grad:
        raise ValueError(
            f"{name} reads a tensor that needs a gradient, and would give it none: detach it, or "
            "pass a learned bias as attn_mask"
        )
    return Formula(tuple(recorder.steps), value, tuple(x.detach() for x in recorder.operands))


class _Recorder(TorchFunctionMode):
    def __init__(self, name: str, arguments: list[Tensor]) -> None:
        self.steps: list[Step] = []
        self.operands: list[Tensor] = []
        self._name, self._device = name, arguments[0].device
        self._values = {id(x): Value(ARGUMENT, place) for place, x in enumerate(arguments)}
        self._alive = [*arguments]

    def value_of(self, x: Tensor) -> Value:
        if id(x) not in self._values:
            self._values[id(x)] = Value(OPERAND, len(self.operands))
            self.operands.append(x)
        return self._values[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, varying = kwargs or {}, list[bool]()
        tree_map_only(Tensor, lambda x: varying.append(self._varies(x)), (args, kwargs))
        name = getattr(func, "__name__", "")
        if not any(varying):
            return func(*args, **kwargs)
        if name in _READS_VALUES:
            raise ValueError(
                f"{self._name} turns an argument into a Python value, but runs on many at once: "
                "use torch.where, & and | in place of if, and and or"
            )
        if name == "__getitem__":
            table, index = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(x, int | Tensor) for x in index):
                func, args = at, (table, *map(self._as_index, index))
        step = Step(func, *tree_map(self._written, (args, kwargs)))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._add(step, result)
        elif isinstance(result, tuple) and any(isinstance(x, Tensor) for x in result):
            together = self._add(step, result)
            for place, item in enumerate(result):
                self._add(Step(tuple.__getitem__, (together, place), {}), item)
        return result

    def _as_index(self, x: int | Tensor) -> Tensor:
        return x if isinstance(x, Tensor) else torch.full((), x, device=self._device)

    def _written(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return Constant(repr(float(x))) if isinstance(x, float) else x
        if x.device != self._device and x.dim():
            raise ValueError(
                f"{self._name} reads a tensor on {x.device}, but q is on {self._device}"
            )
        return self.value_of(x)

    def _add(self, step: Step, result: Any) -> Value:
        self._alive.append(result)
        value = self._values[id(result)] = Value(RESULT, len(self.steps))
        self.steps.append(step)
        return value

    def _varies(self, x: Tensor) -> bool:
        return id(x) in self._values and self._values[id(x)].kind != OPERAND
