"""What an operator is called, and what its name and schema say about it."""

from functools import cache
from typing import Any

import torch

_ALIASES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "neg"}
_ALIASES |= dict.fromkeys(("and", "or", "xor"), "bitwise_and")
_UNTAGGED = set(
    [
        "clone",
        "contiguous",
        "detach",
        "cpu",
        "cuda",
        "float",
        "double",
        "half",
        "bfloat16",
        "bool",
        "int",
        "long",
        "short",
        "byte",
        "zeros_like",
        "ones_like",
        "empty_like",
        "full_like",
        "copy",
        "fill",
        "zero",
        "masked_fill",
        "multiply",
        "divide",
        "subtract",
        "true_divide",
        "floor_divide",
        "negative",
        "absolute",
        "clip",
        "square",
        "conj",
        "resolve_conj",
        "resolve_neg",
        "complex",
        "polar",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "mish",
        "softplus",
        "softsign",
        "hardtanh",
        "hardswish",
        "hardsigmoid",
        "log_sigmoid",
        "isfinite",
        "isclose",
        "real",
        "imag",
        "data",
    ]
)
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "pow", "div", "and", "or", "xor")}
_IN_PLACE |= {"__itruediv__", "__ifloordiv__", "__imod__", "__setitem__"}


def _constant(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


@_constant
def name_of(func: Any) -> tuple[str, bool]:
    """Its name among the rules, and whether it is pointwise."""
    return _name_of(func)


@_constant
def method_name(getter: Any) -> str:
    return str(getter.__self__.__name__)


@_constant
def is_in_place(func: Any) -> bool:
    """Whether it writes to its first argument."""
    name = _name_of(func)[0]
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


@_constant
def is_mutating_op(func: Any) -> bool:
    """Whether it is one of `torch.ops`, and may write to any argument."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in func._schemas.values())
    return isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable


@cache
def _name_of(func: Any) -> tuple[str, bool]:
    name = getattr(func, "__name__", "")
    module = getattr(func, "__module__", None) or "torch"
    if name == "__get__" and callable(func.__self__):  # The compiler looks a method up so.
        return "__get__", False
    if name == "__get__":
        name = getattr(func.__self__, "fget", func.__self__).__name__
    elif module.split(".")[0] != "torch" or module.startswith("torch._ops"):
        return f"{module}.{name}.op", False  # Others' names promise nothing.
    stem = name.strip("_")
    stems = (stem, stem[1:]) if name.endswith("__") and stem[0] in "ri" else (stem,)
    is_conversion = name in ("__float__", "__int__", "__bool__", "__complex__")
    return name, not is_conversion and any(_is_pointwise(_ALIASES.get(x, x)) for x in stems)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return name in _UNTAGGED
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    return name in _UNTAGGED or (torch.Tag.pointwise in tags and not tags & others)
