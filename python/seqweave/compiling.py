"""What every communicating custom op needs in order to survive `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch._C import _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _resolve_process_group

from seqweave.torch_private import OpOverload, is_tracing, uncompiled

# Replaying a CUDA graph would skip the host code that exchanges the header.
TAGS = (torch.Tag.cudagraph_unsafe,)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_awaiting_lowering: list[OpOverload] = []


def is_watched() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see one op."""
    return torch.compiler.is_compiling() or _len_torch_dispatch_stack() > 0


def between_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, without importing the compiler where nothing is compiled."""
    disabled = uncompiled(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return only_inlined()(call)


def only_inlined(with_callees: bool = True) -> Callable[[Function], Function]:
    """Traced where compiled code calls it, but never compiled as a frame of its own.

    Such a frame would be shared by all its callers, and soon pass the limit on recompiling.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(
        skip, skip if with_callees else frames._FrameAction.DEFAULT
    )

    def mark(function: Function) -> Function:
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def in_graph(function: Function) -> Function:
    """A compiled graph holds one call of it, which the compiler then runs on fake tensors.

    As `torch.compiler.allow_in_graph`, without importing the compiler where nothing is compiled.
    """

    def admit() -> None:
        torch.compiler.allow_in_graph(function)

    vars(admit)["_dynamo_marked_constant"] = True  # as `assume_constant_result` does

    @only_inlined()
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            admit()
        return function(*args, **kwargs)

    return cast(Function, call)


def group_name(group: ProcessGroup | None) -> str | None:
    return None if group is None else group.group_name


def named_group(name: Any) -> ProcessGroup | None:
    return None if name is None else _resolve_process_group(name)


def communicating_op(
    name: str, schema: str | None = None
) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """A custom op that stays in every rank's graph, and in program order among its like.

    Its fake must call `keep_order`.
    """

    def define(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        defined = torch.library.custom_op(
            f"seqweave::{name}", function, mutates_args=(), schema=schema, tags=TAGS
        )
        op = getattr(torch.ops.seqweave, name).default
        # For Inductor's code, in which autograd is done with. The dispatcher would convert every
        # argument four times over.
        op.directly = lambda *args: (op if _len_torch_dispatch_stack() else function)(*args)
        torch.fx.node.has_side_effect(op)
        _awaiting_lowering.append(op)
        return defined

    return define


def keep_order() -> None:
    """Chain the communicating ops in Inductor, which is too slow to import before it is needed.

    Inductor orders independent ops by their tensors' sizes. Those differ between ranks whose shards
    are uneven, and so two calls would meet each other's data.
    """
    from torch._inductor import lowering

    while _awaiting_lowering:
        op = _awaiting_lowering.pop()
        lowering.register_lowering(op, type_promotion_kind=None)(_chained(op))


def _chained(op: OpOverload) -> Any:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph: Any = V.graph
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        call = next(
            node for node in reversed(graph.operations) if isinstance(node, ir.FallbackKernel)
        )
        if (previous := getattr(graph, "seqweave_previous", None)) is not None:
            # Those by which torch chains its own ops with effects, which 2.16 has changed.
            after = getattr(graph, "additional_star_deps", graph.additional_buffer_deps)
            after[call.get_operation_name()].add(previous.get_name())
        graph.seqweave_previous = call
        # Code in Inductor's cache may be loaded beside another release of seqweave.
        call.python_kernel_name = f"getattr(torch.ops.{op}, 'directly', torch.ops.{op})"
        return result

    return lower


def has_symbols(example: torch.Tensor) -> bool:
    """For a fake: whether a compiler asks. A bare `FakeTensorMode` needs plain numbers."""
    return isinstance(example, FakeTensor) and example.fake_mode.shape_env is not None


def unseen_sizes(example: torch.Tensor) -> AbstractContextManager[None]:
    """Around an op whose `run_time_sizes` stay inside the function that Dynamo is running."""
    is_recorded = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    if is_recorded or not (is_tracing() and has_symbols(example)):
        return nullcontext()
    return example.fake_mode.shape_env.ignore_fresh_unbacked_symbols()  # type: ignore[attr-defined]


def run_time_sizes(example: torch.Tensor, count: int, least: int = 0) -> Sequence[Any]:
    """For a fake: sizes that only the real op will know, such as a peer's length.

    `ctx.new_dynamic_size` would break the graph unless it is compiled with fullgraph=True.
    """
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    assert isinstance(example, FakeTensor) and example.fake_mode.shape_env is not None
    sizes = [example.fake_mode.shape_env.create_unbacked_symint() for _ in range(count)]
    for size in sizes:
        _constrain_range_for_size(size, min=least)
    return sizes
