"""Where a rehearsal runs: forwards that leave the model and the generators as they were."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqweave.integrations.patching import holding, package_of
from seqweave.integrations.proof import woken
from seqweave.integrations.transformers.origin import foreign_code
from seqweave.integrations.transformers.patch import shadowing
from seqweave.integrations.transformers.views import seeing
from seqweave.sharded.quantized import reads_all_rows
from seqweave.torch_private import (
    CALL,
    COMPILED_CALL,
    TorchDispatchMode,
    has_own_dispatch,
    hook_tables,
    own_buffers,
    schemas_of,
    tree_leaves,
)

aten = torch.ops.aten

_OWN_OPERATORS = "aten::", "prim::", "profiler::", "seqweave::"
_TYPICAL_DRAWS = {
    aten.bernoulli: 1.0,
    aten.bernoulli_: 1.0,
    aten.rand: 0.5,
    aten.rand_like: 0.5,
    aten.randn: 0.0,
    aten.randn_like: 0.0,
}


@contextmanager
def staged(model: nn.Module, modes: Sequence[bool]) -> Iterator[None]:
    """No gradients, no foreign hooks, no weights of zero, and each module in its mode."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), seeing(None):
        for module, training in zip(model.modules(), modes, strict=True):
            stack.enter_context(holding(module, "training", training))
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(holding(module, "gradient_checkpointing", False))
        stack.enter_context(_without_foreign_hooks(model))
        stack.enter_context(woken(model))
        stack.enter_context(_keeping_formats(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast would hand the real forward these casts of the weights, which have no gradient.
        stack.callback(torch.clear_autocast_cache)
        if any(modes):
            stack.enter_context(_WithoutNoise())
        yield


@contextmanager
def undone(
    model: nn.Module, seed: int = 0
) -> Iterator[Callable[[], list[tuple[nn.Module, Tensor]]]]:
    """Take back what the block does to weights, buffers, counters, lists, dicts and generators.

    Gives a function that lists the buffers changed so far.
    """
    tables: list[dict[str, Any]] = [x for m in model.modules() for x in (vars(m), own_buffers(m))]
    entries = [
        (table, name, value)
        for table in tables
        for name, value in table.items()
        if isinstance(value, Tensor | int | float | list | None)
    ]
    values = [value for _, _, value in entries]
    lists = [(value, list(value)) for value in values if isinstance(value, list)]
    dicts = [(x, dict(x)) for t in tables for k, x in t.items() if type(x) is dict and k[0] != "_"]
    gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    journal = _Journal([*model.parameters(), *values])

    def changed_buffers() -> list[tuple[nn.Module, Tensor]]:
        kept = set(map(id, values)) - {id(tensor) for tensor, _ in journal.overwritten}
        buffers = ((module, x) for module in model.modules() for x in own_buffers(module).values())
        return [(module, x) for module, x in buffers if x is not None and id(x) not in kept]

    try:
        with torch.random.fork_rng(gpus, device_type="cuda"), journal:
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                generator.manual_seed(seed)
            yield changed_buffers
    finally:
        for tensor, before in reversed(journal.overwritten):
            tensor.data.copy_(before)
        for table, name, value in entries:
            table[name] = value
        for value, items in lists:
            value[:] = items
        for mapping, pairs in dicts:
            mapping.clear()
            mapping.update(pairs)


@contextmanager
def intercepting(model: nn.Module, handle: Callable[..., Any]) -> Iterator[None]:
    """Each call of a module inside `model` goes to `handle(module, call, args, kwargs)`."""

    def call(module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handle(module, original, args, kwargs)

    _, *modules = model.modules()
    with ExitStack() as stack:
        for module in modules:
            calls = {CALL: partial(call, module, getattr(module, CALL)), COMPILED_CALL: None}
            stack.enter_context(shadowing(module, **calls))
        yield


def may_differentiate(model: nn.Module) -> bool:
    """False if hooks shard the weights, since they would take any backward for the step's."""
    hooks = (x for module in model.modules() for x in hook_tables(module)[0].values())
    return not any(package_of(x) in ("torch", "deepspeed", "builtins") for x in hooks)


class Kernels(TorchFunctionMode):
    """Finds code that takes a tensor's address or calls an operator that is not torch's."""

    def __init__(self) -> None:
        super().__init__()
        self.callers: set[nn.Module] = set()
        self.mixers: set[nn.Module] = set()  # the callers that must not get plain rows
        self._running: nn.Module | None = None

    @contextmanager
    def watching(self, module: nn.Module | None) -> Iterator[None]:
        with holding(self, "_running", module), nullcontext() if module is None else self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_address = func is Tensor.data_ptr and not isinstance(args[0], nn.Parameter)
        is_added = any(not x.name.startswith(_OWN_OPERATORS) for x in schemas_of(func))
        if self._running is not None and (takes_address or is_added):
            self.callers.add(self._running)
            if reads_all_rows(func):
                self.mixers.add(self._running)
        return func(*args, **kwargs or {})


@contextmanager
def _keeping_formats(model: nn.Module) -> Iterator[None]:
    """In evaluation a layer may repack its quantized weight, for a kernel that has no backward."""
    weights = [x for x in model.parameters() if foreign_code(type(x)) and not has_own_dispatch(x)]
    values = [x.data for x in weights]
    parts = [part for x in weights for part in vars(x).values() if not callable(part)]
    states = [(vars(x), dict(vars(x))) for x in parts if hasattr(x, "__dict__")]
    try:
        yield
    finally:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        for state, before in states:
            state.clear()
            state.update(before)


@contextmanager
def _without_foreign_hooks(model: nn.Module) -> Iterator[None]:
    def skipped(hook: Callable[..., Any], thread: int, /, *args: Any) -> Any:
        return None if threading.get_ident() == thread else hook(*args)

    tables = [table for module in (None, *model.modules()) for table in hook_tables(module)]
    hooks = [(x, key, hook) for x in tables for key, hook in x.items() if foreign_code(hook)]
    try:
        for table, key, hook in hooks:
            table[key] = partial(skipped, hook, threading.get_ident())
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


class _WithoutNoise(TorchDispatchMode):
    """Dropout, jitter and added noise draw one typical value for all tokens."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket
        if op in (aten.dropout, aten.native_dropout):
            return func(args[0], args[1], False)
        result = func(*args, **kwargs or {})
        if op is aten.uniform_:
            low, high = args[1] if len(args) > 1 else 0.0, args[2] if len(args) > 2 else 1.0
            result.fill_((low + high) / 2)
        elif op is aten.normal_:
            result.fill_(args[1] if len(args) > 1 else 0.0)
        elif op in _TYPICAL_DRAWS:
            result.fill_(_TYPICAL_DRAWS[op])
        return result


class _Journal(TorchDispatchMode):
    """Copies only what is about to be overwritten: a second model would not fit in memory."""

    def __init__(self, watched: list[object]) -> None:
        super().__init__()
        self._storages = set(map(_storage, watched)) - {None}
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (schema,) = kwargs or {}, schemas_of(func)
        given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(x.name)
            for x in schema.arguments
            # Batch norm does not declare that it writes its running statistics.
            if (x.alias_info and x.alias_info.is_write) or x.name.startswith("running_")
        ]
        for tensor in tree_leaves(written):
            if _storage(tensor) in self._storages:
                self.overwritten.append((tensor, tensor.clone()))
        return func(*args, **kwargs)


def _storage(value: Any) -> torch.UntypedStorage | None:
    """None for a shard, and for memory that FSDP has freed and will fill."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return None
    return value.untyped_storage() if value.untyped_storage().nbytes() else None
