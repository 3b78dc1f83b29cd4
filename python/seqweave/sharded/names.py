"""What an operator is called, and what its name and schema say about it."""

import inspect
from functools import cache
from typing import Any

import torch

from seqweave.torch_private import OpOverload, OpOverloadPacket, schemas_of


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIASES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "neg"}
_ALIASES |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_ALIASES |= dict.fromkeys(("and", "or", "xor"), "bitwise_and")
_UNTAGGED = words(
    "clone contiguous detach cpu cuda float double half bfloat16 bool int long short byte "
    "zeros_like ones_like empty_like full_like copy fill zero masked_fill multiply divide "
    "subtract true_divide floor_divide negative absolute clip square conj resolve_conj "
    "resolve_neg complex polar relu6 leaky_relu elu selu celu mish softplus softsign hardtanh "
    "hardswish hardsigmoid log_sigmoid tanhshrink isfinite isclose real imag data"
)
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "pow", "div", "and", "or", "xor")}
_IN_PLACE |= {
    "__itruediv__",
    "__ifloordiv__",
    "__imod__",
    "__ilshift__",
    "__irshift__",
    "__setitem__",
}
# These change their first argument's shape or strides, and not its elements.
RESHAPES_IN_PLACE = {"unsqueeze_", "squeeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_KEYWORDS |= dict.fromkeys(("x", "a", "x1", "query", "tensors"), "input")


def constant(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


@constant
def name_of(func: Any) -> tuple[str, bool]:
    """Its name among the rules, and whether it is pointwise."""
    if isinstance(func, torch.ScriptMethod):  # The cache would keep its module alive.
        return "ScriptMethod", False
    return _name_of(func)


@constant
def method_name(getter: Any) -> str:
    return str(getter.__self__.__name__)


@constant
def is_view_op(func: Any) -> bool:
    """Whether it is one of `torch.ops`, and may give a view."""
    if isinstance(func, OpOverloadPacket):
        return any(getattr(func, overload).is_view for overload in func.overloads())
    return isinstance(func, OpOverload) and func.is_view


@constant
def is_in_place(func: Any) -> bool:
    """Whether it writes to its first argument."""
    name = getattr(func, "__name__", "")
    if not name.endswith("_"):
        return False
    name = name_of(func)[0]
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


@constant
def written_by_schema(func: Any) -> tuple[int | str, ...]:
    """The places and names of the arguments that one of `torch.ops` may write to."""
    return tuple(
        key
        for schema in schemas_of(func)
        for place, x in enumerate(schema.arguments)
        if x.is_write
        for key in ((x.name,) if x.kwarg_only else (x.name, place))
    )


def in_usual_words(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the input by position, and torch's own keywords for NumPy's."""
    kwargs = {_KEYWORDS.get(name, name): x for name, x in kwargs.items()}
    return ((kwargs.pop("input"),) if not args and "input" in kwargs else args), kwargs


def takes(rule: Any, count: int, keywords: tuple[str, ...]) -> bool:
    """Whether a rule can be called with an operator, and such arguments."""
    try:
        inspect.signature(rule).bind(*range(1 + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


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
    is_conversion = name in ("__float__", "__int__", "__long__", "__bool__", "__complex__")
    return name, not is_conversion and any(_is_pointwise(_ALIASES.get(x, x)) for x in stems)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return name in _UNTAGGED
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    return name in _UNTAGGED or (torch.Tag.pointwise in tags and not tags & others)
