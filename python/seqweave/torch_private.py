"""torch's private names, so that a new release has one place to be checked against.

Three kinds stay with the code that adapts them: attention operators in `attention/kernels/sdpa.py`,
the compiler's insides in `compiling.py`, and the ring in `check/ring.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._C._profiler import _RecordFunctionFast as RecordFunctionFast
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup, Store, distributed_c10d
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._mode_utils import no_dispatch as without_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from torch.utils.checkpoint import _StopRecomputationError as StopRecomputation

__all__ = [
    "Convolution",
    "DisableTorchFunctionSubclass",
    "Dropout",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "RecordFunctionFast",
    "StopRecomputation",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "without_dispatch",
    "without_dispatch_modes",
]

uncompiled = torch._disable_dynamo  # The public one imports the compiler.
under_functorch = torch._C._are_functorch_transforms_active
torch_function_again = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
compiler_at_work = torch._C._dynamo.eval_frame.get_eval_frame_callback  # or else None
tell_compiler = torch._check  # that a condition on sizes holds
copy_each = torch._foreach_copy_
flatten_dense = torch._utils._flatten_dense_tensors
unflatten_dense = torch._utils._unflatten_dense_tensors
wrapper_subclass = Tensor._make_wrapper_subclass
refuse_address = torch._C._set_throw_on_mutable_data_ptr
_NCCL: tuple[Any, ...] = tuple(  # None in a build for the CPU, and three from torch 2.16.
    filter(None, (getattr(dist, f"ProcessGroupNCCL{kind}", None) for kind in ("", "2", "Lazy")))
)
_GROUP_NUMBERS = count()
_FREE_KINDS: WeakKeyDictionary[ProcessGroup, list[str]] = WeakKeyDictionary()
_ORDINARY = Tensor, nn.Parameter, FakeTensor, FunctionalTensor
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"  # a module's hooks and forward together


class OwnDispatchKey:
    """A key that only our tensors carry, under which some of aten's operators have our kernels."""

    _NAME = "TESTING_ONLY_GenericWrapper"  # torch leaves it free, and asks it before autograd.

    def __init__(self, kernels: dict[str, Callable[..., Any]]) -> None:
        key: Any = torch._C._parse_dispatch_key(self._NAME)
        self.keys = torch._C.DispatchKeySet(key)
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(torch.library.fallthrough_kernel, self._NAME)
        for name, kernel in kernels.items():
            self._libraries[1].impl(name, kernel, self._NAME)


def is_tracing() -> bool:
    """Whether the compiler is running this code on fake tensors."""
    return TracingContext.try_get() is not None


def detached(x: Tensor) -> Tensor:
    """Or `x` itself, where torch 2.11's compiler reads what it has traced and takes no operator."""
    is_at_rest = isinstance(x, FunctionalTensor) and not torch._C._get_dispatch_mode(
        torch._C._TorchDispatchModeKey.FUNCTIONAL
    )
    return x if is_at_rest else x.detach()


def is_fake_at_rest(x: Tensor) -> bool:
    """Whether the compiler is looking at a fake tensor between two operators."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return isinstance(x, FakeTensor) and mode is None


def break_graph(operator: Any) -> NoReturn:
    """For code that `is_tracing`: leave the call that led here to eager mode."""
    raise UnsupportedOperatorException(operator)


def is_below_autograd() -> bool:
    """Whether this runs inside a `__torch_dispatch__`, or in inference mode's version of that."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Also inside a custom op or a `__torch_dispatch__`."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def with_vmap() -> Iterator[None]:
    """Also inside a custom op that a dispatch mode has passed on."""
    with ExitStack() as stack:
        for name in "Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode":
            key = getattr(torch._C.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def node_of(x: Tensor) -> Any:
    """Its grad_fn, also below autograd, where torch could not renew that of a view."""
    with with_autograd():
        return x.grad_fn


def may_vary(x: Tensor, *dims: int) -> Tensor:
    """Tells the compiler to take any length there from the start."""
    torch._dynamo.maybe_mark_dynamic(x, list(dims))
    return x


def without_recompile_limit() -> Any:
    return torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)


def without_recomputation() -> Any:
    """What is compiled here saves its results for backward, whatever the caller's budget."""
    return torch._functorch.config.patch(activation_memory_budget=1.0)


def keep_busy(device: torch.device, cycles: int) -> None:
    """Queues a kernel that only spins."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(cycles)


def write_count(x: Tensor) -> int:
    """How often it, or a view of it, has been written to in place."""
    return x._version


def current_rerun_scope() -> tuple[int, object]:
    """The backward pass that is running, and the innermost non-reentrant checkpoint or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_checkpoint = hooks and getattr(hooks[0], "__module__", "") == StopRecomputation.__module__
    return torch._C._current_graph_task_id(), hooks[0] if is_checkpoint else None


def in_function_forward() -> bool:
    """Whether this runs in the forward of an autograd Function."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_own_dispatch(x: object) -> bool:
    """Whether it is a subclass whose values may lie in other tensors."""
    kind: Any = type(x)
    return (
        isinstance(x, Tensor)
        and kind not in _ORDINARY
        and kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    )


def is_other_subclass(x: Tensor) -> bool:
    """Whether its class has a say in what operators do."""
    kind: Any = type(x)
    return kind not in _ORDINARY and (
        has_own_dispatch(x) or kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    )


def call_past_torch_function(operator: HigherOrderOperator, args: Any, kwargs: Any) -> Any:
    keys = torch._ops._compute_keyset(args, kwargs, operator.non_fallthrough_keys)
    return operator.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)


def wait_for_collective(x: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(x)


def are_aliases(x: Tensor, y: Tensor) -> bool:
    return torch._C._is_alias_of(x, y)  # type: ignore[attr-defined]


def is_parameter(x: object) -> bool:
    """Also of what stands for one while the compiler traces."""
    return isinstance(x.from_functional() if isinstance(x, FunctionalTensor) else x, nn.Parameter)


def is_compiled_node(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def base_of(x: Any) -> Any:
    """What `x` is a view of, or else `x`. Torch keeps the histories of all its views in step."""
    return x if x._base is None else x._base


def gradient_hooks(x: Tensor) -> dict[int, Any]:
    """The table itself, in the order in which they run, if there is one."""
    return x._backward_hooks or {}


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inner_saving_hooks(pack: Any, unpack: Any) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks that selective checkpointing, from torch 2.16, does not take for the user's."""
    pack._checkpoint_internal = True
    usual = torch.autograd.graph.saved_tensors_hooks
    return getattr(torch.utils.checkpoint, "_checkpoint_internal_hook", usual)(pack, unpack)


def writes_to(x: Tensor) -> int | None:
    """How often `x` was written in place. An inference tensor keeps no count."""
    return None if x.is_inference() else x._version


def schemas_of(function: object) -> list[Any]:
    if isinstance(function, OpOverloadPacket):
        return list(function._schemas.values())
    return [function._schema] if isinstance(function, OpOverload) else []


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_compiled_function(function: Any) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not is_disabled


def outside_functorch() -> Any:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def forward_hooks_on(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


def hook_tables(module: nn.Module | None) -> tuple[dict[int, Any], ...]:
    """The hooks before and after forward and backward: a module's, or those of all modules."""
    if module is None:
        return (
            nn.modules.module._global_forward_pre_hooks,
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_backward_pre_hooks,
            nn.modules.module._global_backward_hooks,
        )
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this keeps a shared module under each of its names."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def devices_of(group: ProcessGroup) -> list[torch.device]:
    return group._device_types


def backend_of(group: ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def collectives_issued(backend: Any) -> int:
    """Raises a RuntimeError if the backend does not count them."""
    return int(backend._get_sequence_number_for_group())


def timeout_of(group: ProcessGroup) -> timedelta:
    """Another framework's subclass may have no backend, and the fake backend has no options."""
    options = (getattr(backend_of(group, x), "options", None) for x in devices_of(group))
    return next((x._timeout for x in options if x is not None), dist.default_pg_timeout)


def set_timeout(backend: Any, timeout: Any) -> None:
    backend._set_default_timeout(timeout)


default_store = distributed_c10d._get_default_store


def known_groups() -> dict[ProcessGroup, dict[int, int]]:
    """The live groups that torch has made, each with its ranks by global rank."""
    return distributed_c10d._world.pg_group_ranks


def gloo_backend(store: Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def nccl_of(group: ProcessGroup) -> Any:
    """Its NCCL backend, also behind the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL. Or None."""
    cuda = torch.device("cuda")
    backend = backend_of(group, cuda) if cuda in devices_of(group) else None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, _NCCL) else None


def nccl_backend(
    like: Any, store: Store, rank: int, size: int, device: torch.device, multiprocessors: int
) -> Any:
    """On a high-priority stream."""
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas, options._timeout = multiprocessors, like.options._timeout
    options.group_name = f"seqweave/{like.options.group_name}/{size}"
    if isinstance(like, _NCCL[1:]):  # These are for one device, which they would else guess.
        return _NCCL[1](store, rank, size, options, device)
    return dist.ProcessGroupNCCL(store, rank, size, options)


def unlisted_group(store: Store, rank: int, size: int, backends: dict[str, Any]) -> ProcessGroup:
    """`backends` are by device type. Custom ops find the group by its name while it lives."""
    group, kinds = ProcessGroup(store, rank, size), ProcessGroup.BackendType
    for device, backend in backends.items():
        kind = kinds.NCCL if isinstance(backend, _NCCL) else kinds.GLOO
        group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)
    group._set_group_name(distributed_c10d.GroupName(f"seqweave/{next(_GROUP_NUMBERS)}"))
    distributed_c10d._register_process_group(group.group_name, group)
    return group


def end_with(group: ProcessGroup, backend: Any) -> None:
    """Have torch flush, shut down or abort a CUDA `backend` whenever it does that to `group`.

    A group does so for every kind of backend that it was ever given, even if no device uses it.
    """
    kinds, cuda = ProcessGroup.BackendType, torch.device("cuda")
    theirs, used = backend_of(group, cuda), {backend_of(group, x).name() for x in devices_of(group)}
    if free := _FREE_KINDS.setdefault(group, sorted({"mpi", "ucc", "xccl"} - used)):
        group._register_backend(cuda, getattr(kinds, free.pop().upper()), backend)
        group._register_backend(cuda, kinds.NCCL, theirs)


# Attributes of FSDP1's and DeepSpeed's shards, which pass for plain parameters.
SHARD_MARKS = frozenset({"_fsdp_flattened", "_is_flat_param", "ds_id"})


def fsdp_units() -> list[Any]:
    """Every group of weights in the process that FSDP2 reduces together."""
    from torch.distributed._composable_state import _module_state_mapping

    units: list[Any] = []
    for state in (vars(x) for reference in _module_state_mapping.values() if (x := reference())):
        units += state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
    return [unit for unit in units if unit is not None]


def fsdp_owner(weight: Any) -> nn.Module:
    return weight._module_info.module


def fsdp_unsharded(weight: Any) -> Any:
    return getattr(weight, "_unsharded_param", None)


def fsdp_accumulated(weight: Any) -> Tensor | None:
    """The gradient of earlier passes that were not reduced, where torch keeps that apart."""
    return vars(weight).get("unsharded_accumulated_grad")


def tables_in_forward(module: nn.Module) -> list[dict[Any, Any]]:
    """What a call of the module uses, besides its weights and plain attributes."""
    return [module._modules, module._buffers, module._forward_pre_hooks, module._forward_hooks]


def code_around_modules() -> list[Any]:
    """The hooks and modes that are in force for all modules."""
    from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = *_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values(), *modes]
