"""Reducing parameters' gradients over a group, for models that run without DDP or FSDP."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.collectives.handle import Handle
from seqweave.collectives.request import refusal
from seqweave.group import Group, resolve_parallel
from seqweave.ranks import transport
from seqweave.ranks.agreement import agree, share
from seqweave.ranks.failures import guard
from seqweave.torch_private import copy_each, flatten_dense, unflatten_dense

Parameters = nn.Module | Mapping[str, Tensor]

_BUCKET_BYTES = 32 << 20
_ALONE_BYTES = 4 << 20  # From here up, two copies cost more than a collective of its own.
_IN_FLIGHT = 2


def average_grads(module: Parameters, group: Group, *, check: bool = True) -> None:
    """Average in place the gradients of a module's trainable parameters, or of a dict of them.

    A gradient that is None on some ranks counts as zero there; on all, it stays None. With
    `check=False`, the same gradients must be None on every rank.
    """
    _reduce_grads("average_grads", module, resolve_parallel(group), check, average=True)


def sum_grads(module: Parameters, group: Group, *, check: bool = True) -> None:
    """As `average_grads`, for code whose objective is the sum of the ranks' losses."""
    _reduce_grads("sum_grads", module, resolve_parallel(group), check, average=False)


def _reduce_grads(
    name: str, module: Parameters, group: ProcessGroup | None, check: bool, average: bool
) -> None:
    try:
        parameters = _trainable(module)
    except TypeError as error:
        raise refusal(name, str(error), group if check else None) from None
    if group is None:
        return
    with guard(group, name, check):
        if check:
            _agree_and_fill(name, parameters, group)
        _reduce(parameters, group, average)


def _reduce(parameters: dict[str, Tensor], group: ProcessGroup, average: bool) -> None:
    grads = [grad for p in parameters.values() if (grad := p.grad) is not None]
    pending: deque[Handle] = deque()
    with torch.no_grad():
        for bucket in _buckets(grads):
            if len(pending) == _IN_FLIGHT:
                pending.popleft()._finish()
            pending.append(_start(bucket, group, average))
        for handle in pending:
            handle._finish()


def _trainable(module: Parameters) -> dict[str, Tensor]:
    """In the order of their names, which ranks share even if they built the model differently."""
    if not isinstance(module, (nn.Module, Mapping)):
        raise TypeError(f"expected a module or a dict of parameters, not {type(module).__name__}")
    named = module.named_parameters() if isinstance(module, nn.Module) else module.items()
    unique: dict[int, tuple[str, Tensor]] = {}  # A tied parameter is reduced once.
    for name, p in sorted(named):
        if not isinstance(p, Tensor):
            raise TypeError(f"{name} is a {type(p).__name__}, not a parameter")
        if p.requires_grad:
            unique.setdefault(id(p), (name, p))
            grad = p.grad
            if grad is not None and (type(grad) is not Tensor or grad.layout is not torch.strided):
                raise TypeError(
                    f"the gradient of {name} is sparse or distributed; leave it to DDP or FSDP"
                )
    return dict(unique.values())


def _agree_and_fill(name: str, parameters: dict[str, Tensor], group: ProcessGroup) -> None:
    """Refuse different parameters, and give zeros to those that have a gradient only elsewhere."""
    fields = {
        f"the trainable parameter {key}": (list(p.shape), _grad_dtype(p), p.device.type)
        for key, p in parameters.items()
    }
    missing = [key for key, p in parameters.items() if p.grad is None]
    if any(count for (count,) in agree(group, name, fields, [len(missing)])):
        unused = set.intersection(*map(set, share(group, missing)))
        for key in set(missing) - unused:
            p = parameters[key]
            p.grad = torch.zeros_like(p, dtype=_grad_dtype(p))


def _grad_dtype(p: Tensor) -> torch.dtype:
    return (p.grad_dtype or p.dtype) if p.grad is None else p.grad.dtype


def _buckets(grads: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """By sizes and dtypes alone: strides may differ between ranks."""
    filling: dict[object, list[Tensor]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for grad in grads:
        nbytes = grad.nbytes
        if nbytes >= _ALONE_BYTES:
            yield [grad]
        elif nbytes:
            kind = grad.dtype, grad.get_device()
            filling[kind].append(grad)
            filled[kind] += nbytes
            if filled[kind] >= _BUCKET_BYTES:
                del filled[kind]
                yield filling.pop(kind)
    yield from filling.values()


def _start(bucket: list[Tensor], group: ProcessGroup, average: bool) -> Handle:
    then = None
    if len(bucket) == 1 and bucket[0].is_contiguous() and not bucket[0].is_conj():
        flat = bucket[0]
    else:
        flat = flatten_dense(bucket).resolve_conj()
        pieces = unflatten_dense(flat, bucket)
        then = partial(copy_each, bucket, pieces)
    if average:
        flat.div_(group.size())
    return Handle(flat, transport.all_reduce(group, flat, "sum"), then)
