"""Where a rehearsal runs: forwards that leave the model and the generators as they were."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.integrations.transformers.patch import holding
from seqweave.torch_private import TorchDispatchMode, own_buffers, schemas_of, tree_leaves

aten = torch.ops.aten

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
    """No gradients, each module in its mode, and the same random stream on every rank."""
    gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus):
            generator.manual_seed(0)
        for module, training in zip(model.modules(), modes, strict=True):
            stack.enter_context(holding(module, "training", training))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast would hand the real forward these casts of the weights, which have no gradient.
        stack.callback(torch.clear_autocast_cache)
        if any(modes):
            stack.enter_context(_WithoutNoise())
        yield


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Take back what the block does to the model's weights, buffers, counters and lists."""
    tables: list[dict[str, Any]] = [x for m in model.modules() for x in (vars(m), own_buffers(m))]
    entries = [
        (table, name, value)
        for table in tables
        for name, value in table.items()
        if isinstance(value, Tensor | int | float | list | None)
    ]
    values = [value for _, _, value in entries]
    lists = [(value, list(value)) for value in values if isinstance(value, list)]
    journal = _Journal([*model.parameters(), *values])
    try:
        with journal:
            yield
    finally:
        for tensor, before in reversed(journal.overwritten):
            tensor.data.copy_(before)
        for table, name, value in entries:
            table[name] = value
        for value, items in lists:
            value[:] = items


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
