"""Parts of torch that ask no `__torch_function__`, and would take a rank's rows for the whole.

Each is wrapped once, and does as before for all other tensors.
"""

import sys
from functools import cache, partial, wraps
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F

from seqweave.sharded.names import constant
from seqweave.torch_private import DisableTorchFunctionSubclass, tree_leaves

SCRIPTS: Any = torch.ScriptFunction, torch.ScriptMethod


class Proxy(torch.Tensor):
    """A tensor whose storage is not all there is to it."""

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return type(self).__torch_function__(torch.Tensor.set_, (), (self, *args), kwargs)


@cache
def watch_scripts() -> None:
    def watched(original: Any) -> Any:
        @wraps(original)
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Proxy)]
            if given and torch._C._is_torch_function_enabled():
                return type(given[0]).__torch_function__(script, (), args, kwargs)
            return original(script, *args, **kwargs)

        return call

    for kind in SCRIPTS:
        kind.__call__ = watched(kind.__call__)


@constant
def watch_compiler() -> None:
    """It misses `cat((a, b))`, `q, k, v = x`, and operators such as `randn_like`."""
    if "torch._dynamo" in sys.modules:
        _watch_compiler()


@constant
def note_inlined() -> None:
    """The graph has the rules in it, so it must run on the stored rows, and not ask them again."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    vars(graph)["call_user_compiler"] = partial(_compiled_for_stored_rows, ref(graph))


def _compiled_for_stored_rows(graph: Any, *args: Any) -> Any:
    compiled = type(graph()).call_user_compiler(graph(), *args)

    def run(*inputs: Any) -> Any:
        with DisableTorchFunctionSubclass():
            return compiled(*inputs)

    return run


@cache
def _watch_compiler() -> None:
    from torch._dynamo import variables

    dispatch: Any = variables.torch_function
    function: Any = variables.TorchInGraphFunctionVariable
    flatten, is_asked = dispatch._flatten_vts, function.torch_function_override_enabled

    def is_ours(x: Any) -> bool:
        return dispatch.has_torch_function(x) and issubclass(x.python_type(), Proxy)

    def with_tuples(given: Any) -> list[Any]:
        found = flatten(given)
        tuples = [x for x in found if x.is_realized() and isinstance(x, variables.TupleVariable)]
        return [*found, *[item for x in tuples for item in with_tuples(x.items) if is_ours(item)]]

    def asks(self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        return is_asked(self, tx, args, kwargs) or (
            _is_operator(self.get_function())
            and dispatch.can_dispatch_torch_function(tx, args, kwargs)
            and any(map(is_ours, dispatch._get_all_args(args, kwargs)))
        )

    tensor: Any = dispatch.TensorWithTFOverrideVariable
    unpack = tensor.unpack_var_sequence

    def unpacked(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_ours(self) and dispatch.can_dispatch_torch_function(tx, [self], {})):
            return unpack(self, tx, *args, **kwargs)
        return list(self.call_method(tx, "unbind", [], {}).items)

    def assigned(self: Any, tx: Any, key: Any, value: Any) -> Any:
        is_split = value is not None and (is_ours(self) or is_ours(value))
        if not (is_split and dispatch.can_dispatch_torch_function(tx, [self, value], {})):
            return assign(self, tx, key, value)
        method = function(torch.Tensor.__setitem__)
        return dispatch.dispatch_torch_function(tx, method, [self, key, value], {})

    # From torch 2.14 on, `x[key] = value` has a way of its own into the graph.
    plain_tensor: Any = variables.TensorVariable
    assign: Any = getattr(plain_tensor, "mp_ass_subscript_impl", None)
    if assign is not None:
        plain_tensor.mp_ass_subscript_impl = assigned
    torch.compiler.allow_in_graph(F.rms_norm)  # torch 2.11 cannot trace its way to a subclass.
    tensor.unpack_var_sequence = unpacked
    dispatch._flatten_vts, function.torch_function_override_enabled = with_tuples, asks


def _is_operator(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    homes = torch._C._VariableFunctions, torch._C._nn
    is_native = any(getattr(home, name, None) is func for home in homes)
    return (
        hasattr(torch.ops.aten, name)
        if is_native
        else (getattr(func, "__module__", None) == F.__name__)
    )
