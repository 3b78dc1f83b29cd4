"""Ranks compare a model's weights and buffers before every forward.

Torch counts most writes to a tensor, but none through `.data` and none to an inference tensor. So
every forward reads a sample of each, and a sum over all of those whose count has moved. One number
for them all goes in the forward's header. Only if that differs are they compared by name.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.collectives import broadcast
from seqweave.integrations.samples import WHOLE, digest_later, sample, total
from seqweave.ranks.agreement import share
from seqweave.torch_private import (
    SHARD_MARKS,
    DisableTorchFunctionSubclass,
    has_own_dispatch,
    own_buffers,
    own_parameters,
    without_dispatch_modes,
    writes_to,
)

_PLAIN = Tensor, nn.Parameter


class Weights:
    """Of one model. This keeps none of them alive, so that offloading frees their memory."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._ranks = group, frozenset(dist.get_process_group_ranks(group))
        self._totals: dict[tuple[int, int | None], Tensor] = {}  # by identity and count of writes
        self._harmless: Sequence[int] | None = None  # the digests that were last accepted

    def digest(self, modules: list[nn.Module]) -> Callable[[], int]:
        """Call the result after any other wait for the device, and it adds none."""
        tables = chain(map(own_parameters, modules), map(own_buffers, modules))
        tensors: Iterable[Any] = chain.from_iterable(map(dict.values, tables))
        if self._harmless is None:
            tensors = chain(tensors, *(_constants(module).values() for module in modules))
        with _reading():
            dense = [] if _has_stand_ins(modules) else list(self._at_hand(tensors))
            large = {(id(x), writes_to(x)): x for x in dense if x.numel() > WHOLE}
            known = self._totals
            self._totals = {
                key: known[key] if key in known else total(x) for key, x in large.items()
            }
            return digest_later([*dense, *self._totals.values()])

    def settle(self, digests: Sequence[int], model: nn.Module, operation: str) -> None:
        """Raise on every rank if the ranks' `digests` differ for a reason that matters."""
        if len(set(digests)) > 1:
            self._totals = {}  # A write that only some ranks counted has left the others' behind.
            if not all(share(self._group, digests == self._harmless)):
                self._compare(model, operation)
        self._harmless = digests

    def _compare(self, model: nn.Module, operation: str) -> None:
        weights = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        listed = {*weights, *buffers}
        for path, module in model.named_modules() if self._harmless is None else ():
            buffers |= {f"{path}.{key}".lstrip("."): x for key, x in _constants(module).items()}
        is_readable = not _has_stand_ins(list(model.modules()))
        with _reading():
            texts = {
                name: "; ".join(map(_describe, self._at_hand([x] if is_readable else [])))
                for name, x in (weights | buffers).items()
            }
        ranks = share(self._group, [texts, sorted(listed)])
        unequal = [
            name
            for name in dict.fromkeys(name for theirs, _ in ranks for name in theirs)
            if len({theirs.get(name) for theirs, _ in ranks} - {None, ""}) > 1
            or len({name in theirs for _, theirs in ranks}) > 1
        ]
        firsts = broadcast({x: _plain(buffers.get(x)) for x in unequal}, self._group)
        own = [x for x in unequal if not _is_close(_plain(buffers.get(x)), firsts[x])]
        first = ranks[0][0]
        own = [x for x in own if texts.get(x) != first.get(x) or not first.get(x)]
        for rank, names in list(enumerate(share(self._group, own)))[1:]:
            if names:
                kind = "buffers" if all(name in buffers for name in names) else "weights"
                raise ValueError(
                    f"{operation}: ranks 0 and {rank} disagree on {len(names)} {kind}, such as "
                    f"{names[0]}. Load and change them alike on every rank, seed the ranks alike "
                    "before new ones are made, and average the gradients before a step, as DDP does"
                )

    def _at_hand(self, tensors: Iterable[Any]) -> Iterator[Tensor]:
        """The dense tensors that hold the values of those that every rank has whole."""
        for x in tensors:
            if x is None or x.is_meta or not SHARD_MARKS.isdisjoint(vars(x)):
                continue
            if type(x) not in _PLAIN and has_own_dispatch(x):
                yield from self._at_hand(self._inner(x))
            elif x.layout is not torch.strided:
                yield x.to_sparse_coo().coalesce().values()
            elif not x.is_nested:
                yield x.int_repr() if x.is_quantized else x

    def _inner(self, x: Any) -> list[Tensor]:
        if not hasattr(x, "__tensor_flatten__"):
            return []
        if hasattr(x, "placements") and _is_sharded(x.device_mesh, x.placements, self._ranks):
            return []
        parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, Tensor)]


@contextmanager
def _reading() -> Iterator[None]:
    with torch.no_grad(), DisableTorchFunctionSubclass(), without_dispatch_modes():
        yield


@lru_cache(maxsize=64)
def _is_sharded(mesh: Any, placements: Sequence[Any], ranks: frozenset[int]) -> bool:
    """Whether one of `ranks` has another part of such a DTensor than this rank."""
    places = zip(placements, mesh.get_coordinate(), strict=True)
    alike = mesh.mesh[tuple(slice(None) if kind.is_replicate() else at for kind, at in places)]
    return not ranks.isdisjoint({*mesh.mesh.flatten().tolist()} - {*alike.flatten().tolist()})


def _constants(module: nn.Module) -> dict[str, Tensor]:
    """Tensors in plain attributes. After the first forward they may be a rank's own results."""
    return {k: x for k, x in vars(module).items() if type(x) is Tensor and not x.requires_grad}


def _has_stand_ins(modules: list[nn.Module]) -> bool:
    """diffusers' offloading to disk leaves uninitialised tensors in the weights' place."""
    registries = [vars(m)["_diffusers_hook"] for m in modules if "_diffusers_hook" in vars(m)]
    groups = (getattr(hook, "group", None) for x in registries for hook in x.hooks.values())
    return any(getattr(group, "offload_to_disk_path", None) for group in groups)


def _describe(x: Tensor) -> str:
    values = sample(x.contiguous()).clone(memory_format=torch.contiguous_format)
    code = zlib.crc32(values.cpu().view(torch.uint8).numpy().tobytes())
    return f"{x.dtype}{list(x.shape)} {code} {total(x).item()}"


def _plain(x: Tensor | None) -> Tensor | None:
    return x if type(x) is Tensor and x.layout is torch.strided and not x.is_meta else None


def _is_close(own: Tensor | None, first: Tensor | None) -> bool:
    """Each rank works out its buffers, such as running means, and may round them differently."""
    if own is None or first is None or (own.shape, own.dtype) != (first.shape, first.dtype):
        return False
    if not (own.is_floating_point() or own.is_complex()) or own.element_size() < 2:
        return False
    tolerance = max(1e-5, torch.finfo(own.dtype).eps)
    size = float(first.abs().nan_to_num(0, 0).mean())
    return torch.allclose(own, first.to(own.device), tolerance, tolerance * size, equal_nan=True)
