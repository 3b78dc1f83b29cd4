"""What an operator is called, and what its name and schema say about it."""

import inspect
from functools import lru_cache
from typing import Any

import torch

from seqweave.torch_private import OpOverload, OpOverloadPacket, schemas_of


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIASES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "neg"}
_ALIASES |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_ALIASES |= dict.fromkeys(("and", "or", "xor"), "bitwise_and")
_UNTAGGED = words(
    "clone cpu cuda float double half bfloat16 bool int long short byte to_copy "
    "zeros_like ones_like empty_like full_like copy fill zero masked_fill multiply divide "
    "subtract true_divide floor_divide negative absolute clip square resolve_conj "
    "resolve_neg complex polar relu6 leaky_relu elu selu celu mish softplus softsign hardtanh "
    "hardswish hardsigmoid log_sigmoid tanhshrink isfinite isclose"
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
# The aten operators that take the arguments of the function of their name. Views all do.
_AS_FUNCTIONS = words("addmm amax amin baddbmm bmm cat max mean min mm sum")
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_KEYWORDS |= dict.fromkeys(("x", "a", "x1", "query", "tensors"), "input")


@lru_cache(maxsize=4096)
def name_of(func: Any) -> tuple[str, bool]:
    """Its name among the rules, and whether it is pointwise."""
    name = getattr(func, "__name__", "")
    module = getattr(func, "__module__", None) or "torch"
    if name == "__get__":
        name = attribute_name(func)
    elif isinstance(func, OpOverload) and func.namespace == "aten":
        name = func.overloadpacket.__name__
        if not (func.is_view or name in _AS_FUNCTIONS or name == "_unsafe_view"):
            return f"aten.{name}", _is_pointwise(name.strip("_")) and not _has_out(func)
    elif module.split(".")[0] != "torch" or module.startswith("torch._ops"):
        return f"{module}.{name}", False  # Others' names promise nothing.
    stem = name.strip("_")
    stems = (stem, stem[1:]) if name.endswith("__") and stem[0] in "ri" else (stem,)
    is_conversion = name in ("__float__", "__int__", "__long__", "__bool__", "__complex__")
    return name, not is_conversion and any(_is_pointwise(_ALIASES.get(x, x)) for x in stems)


@lru_cache(maxsize=256)
def caller_named(module: str, name: str) -> Any:
    """Calls its first argument. The caches here would keep a closure, and its tensors, alive."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__module__, call.__name__ = module, name
    return call


def as_function(func: Any) -> Any:
    """Rules may pass other arguments than one overload of aten's takes."""
    name = name_of(func)[0]
    return getattr(torch, name) if isinstance(func, OpOverload) and name in _AS_FUNCTIONS else func


def attribute_name(accessor: Any) -> str:
    return str(getattr(accessor.__self__, "fget", accessor.__self__).__name__)


@lru_cache(maxsize=4096)
def may_view(func: Any) -> bool:
    """Whether aten's operator of that name may give a view."""
    if isinstance(func, OpOverload):
        return bool(func.is_view)
    packet = func if isinstance(func, OpOverloadPacket) else _packet(name_of(func)[0])
    return any(
        x.alias_info is not None and not x.alias_info.is_write
        for schema in schemas_of(packet)
        for x in schema.arguments
    )


def is_in_place(func: Any) -> bool:
    """Whether it writes to its first argument."""
    name = name_of(func)[0]
    return name.removeprefix("aten.") in _IN_PLACE or (
        name.endswith("_") and not name.endswith("__")
    )


def written_by_schema(func: Any) -> tuple[int | str, ...]:
    """The places and names of the arguments that one of `torch.ops` may write to."""
    # Batch norm does not declare that it writes its running statistics.
    return tuple(
        key
        for schema in schemas_of(func)
        for place, x in enumerate(schema.arguments)
        if x.is_write or x.name.startswith("running_")
        for key in ((x.name,) if x.kwarg_only else (x.name, place))
    )


@lru_cache(maxsize=4096)
def updates_statistics(func: Any) -> bool:
    """Whether a function may write to later arguments, which torch then does not count."""
    return any(key != 0 for key in written_by_schema(_packet(name_of(func)[0])) if type(key) is int)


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


def _has_out(func: OpOverload) -> bool:
    return any(x.is_out for x in schemas_of(func)[0].arguments)


def _packet(name: str) -> OpOverloadPacket | None:
    packet = getattr(torch.ops.aten, name, None)
    return packet if isinstance(packet, OpOverloadPacket) else None


def _is_pointwise(name: str) -> bool:
    if name in _UNTAGGED or (packet := _packet(name)) is None:
        return name in _UNTAGGED
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    return torch.Tag.pointwise in tags and not tags & others
