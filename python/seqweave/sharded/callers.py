"""Who is using a sharded tensor: the model, the compiler, or a hand-written derivative."""

import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch._guards import _TLS as _compiler
from torch.autograd.function import BackwardCFunction
from torch.distributed import ProcessGroup

from seqweave.ranks.failures import is_guarded
from seqweave.sharded.bypasses import watch_compiler
from seqweave.sharded.names import name_of
from seqweave.torch_private import in_backward

# Checkpointing of other makes calls these on the way to its rerun.
_KEEP_THE_CUT = {"detach", "to", "cuda", "clone", "data", "backward", "grad"}
_SIZE = torch.Tensor.size


def want_local_rows(subclass: type, func: Any) -> bool:
    """Whether the caller of a `__torch_function__` works on what this rank stores."""
    if _compiler.__dict__.get("compile_context") is not None:
        _admit_to_compiled_graphs(subclass)
        watch_compiler()
        return True
    caller = _module(sys._getframe(2)) if func is _SIZE else ""
    if caller.startswith("torch._dynamo"):
        return True
    if caller == "torch._functorch.vmap":
        raise ValueError(
            f"{place_in_model()} hands a split tensor to vmap, which seqweave cannot follow. "
            "Pass it sw.whole(x)"
        )
    if torch.is_grad_enabled() or not in_backward() or name_of(func)[0] in _KEEP_THE_CUT:
        return False
    # A derivative is given this rank's rows of the gradient. A rerun is a forward again.
    for frame in _frames():
        if _module(frame) == "torch.utils.checkpoint":
            return False
        if _is_apply(frame) and "self" in frame.f_locals:
            break
    return True


def refuse_own_backward() -> None:
    """The backward of a custom Function would know nothing of an exchange in its forward."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    for frame in _frames():
        if _is_apply(frame) and "self" in frame.f_locals:
            return
        if (function := _function_with_forward(frame.f_code)) is None:
            continue
        contexts: list[Any] = [
            x for x in frame.f_locals.values() if isinstance(x, BackwardCFunction)
        ]
        # Beside a setup_context, forward cannot tell whether a gradient will be asked for.
        may_need_grad = not contexts or any(contexts[0].needs_input_grad)
        if may_need_grad and "checkpoint" not in function.__name__.lower():
            raise ValueError(
                f"{function.__qualname__} mixes tokens in an autograd Function, whose backward "
                "would see one rank's only. Write it in torch's operators, or as a custom_op"
            )
        return


@cache
def _function_with_forward(code: CodeType) -> type | None:
    """Found by its code, because from torch 2.14 on `apply` leaves no frame."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind
        kinds += kind.__subclasses__()
    return None


def refuse_hook() -> None:
    for frame in _frames():
        hook = frame.f_locals.get("hook") if _module(frame) == "torch.nn.modules.module" else None
        if hook is None or getattr(hook, "__module__", "").startswith("seqweave."):
            continue
        if "hook(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            raise ValueError(
                f"{place_in_model()} is in a hook that needs the other ranks' tokens, and the "
                "ranks have different hooks. Register it on every rank"
            )


def has_agreed(group: ProcessGroup) -> bool:
    return is_guarded(group) or in_backward()


def place_in_model() -> str:
    """The innermost line of code that is neither torch's nor seqweave's."""
    for frame in _frames():
        if _module(frame).split(".")[0] not in ("torch", "seqweave"):
            return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"
    return "torch"


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_apply(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("apply") and _module(frame) == "torch.autograd.function"


def _admit_to_compiled_graphs(subclass: type) -> None:
    """A graph's first run is watched by a mode that fails on any type outside this tuple."""
    from torch._functorch._aot_autograd import runtime_wrappers as module

    if subclass not in module.HANDLED_TYPES:
        vars(module)["HANDLED_TYPES"] = (*module.HANDLED_TYPES, subclass)
