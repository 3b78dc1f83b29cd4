"""Ranks compare a model's weights, buffers and constants before every forward.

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
from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.collectives import broadcast
from seqweave.compiling import between_graphs
from seqweave.integrations.constants import PLAIN_VALUES, Constants, names_of, stamps
from seqweave.integrations.fingerprint import GENERATORS, fingerprints, number_of
from seqweave.integrations.samples import WHOLE, Samples, is_sampled_in_place, sample, total
from seqweave.integrations.settings import Survey
from seqweave.ranks.agreement import share
from seqweave.ranks.meeting import members_of
from seqweave.torch_private import (
    SHARD_MARKS,
    DisableTorchFunctionSubclass,
    has_own_dispatch,
    own_buffers,
    own_parameters,
    without_dispatch_modes,
    writes_to,
)
from seqweave_ops import backend

_PLAIN = Tensor, nn.Parameter


class Weights:
    """Of one model. This keeps none of them alive, so that offloading frees their memory."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._ranks = group, frozenset(members_of(group))
        self._totals: dict[tuple[int, int | None], Tensor] = {}  # by identity and count of writes
        self._harmless: Sequence[int] | None = None  # the digests that were last accepted
        self._constants, self._stamps = Constants(), stamps({})
        self._seen: object = None
        self._kept: tuple[Samples, int] | None = None  # while nothing is seen to change

    def digest(self, survey: Survey) -> Callable[[], int]:
        """Call the result after any other wait for the device, and it adds none."""
        is_unchanged = self._seen == (ref(survey), survey.writes)
        self._seen = ref(survey), survey.writes
        with _reading():
            if is_unchanged and self._kept is not None:
                samples, number = self._kept
            else:
                samples, number = self._read(survey, may_keep=is_unchanged)
            read = samples.digest_later()
        return lambda: read() ^ number

    def _read(self, survey: Survey, may_keep: bool) -> tuple[Samples, int]:
        modules, self._kept = survey.modules, None
        constants = self._constants.read(modules)
        self._stamps = stamps(constants)
        tables = chain(map(own_parameters, modules), map(own_buffers, modules))
        tensors = [x for x in chain.from_iterable(map(dict.values, tables)) if x is not None]
        tensors += [x for x in constants.values() if type(x) is Tensor]
        number = number_of([x if type(x) in PLAIN_VALUES else _text(x) for x in constants.values()])
        has_stand_ins = _has_stand_ins(modules)
        dense = [] if has_stand_ins else list(self._at_hand(tensors))
        large = {(id(x), writes_to(x)): x for x in dense if x.numel() > WHOLE}
        known = self._totals
        self._totals = {key: known[key] if key in known else total(x) for key, x in large.items()}
        # The survey must vouch for all the memory that kept samples read.
        may_keep = (
            may_keep
            and not has_stand_ins
            and not any(isinstance(x, GENERATORS) for x in constants.values())
            and all(type(x) in _PLAIN for x in tensors)
            and {*map(id, dense)} <= {*map(id, tensors)}
            and all(map(is_sampled_in_place, dense))
        )
        keep = backend.native("borrowed_view") if may_keep else None
        reading = Samples([*dense, *self._totals.values()], keep), number
        self._kept = reading if keep else None
        return reading

    def settle(self, digests: Sequence[int], model: nn.Module, operation: str) -> None:
        """Raise on every rank if the ranks' `digests` differ for a reason that matters."""
        if len(set(digests)) > 1:
            # A write that only some ranks counted has left the others' totals behind.
            self._totals, self._kept = {}, None
            if not all(share(self._group, digests == self._harmless)):
                self._compare(model, operation)
        self._harmless = digests

    @between_graphs
    def after_forward(self) -> None:
        now = stamps(self._constants.again())
        if now != self._stamps:
            self._constants.keep({key for key, x in now.items() if self._stamps.get(key, x) == x})
            self._kept = None

    def _compare(self, model: nn.Module, operation: str) -> None:
        weights = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        modules = list(model.modules())
        values = weights | buffers | self._common_constants(model, modules)
        is_readable = not _has_stand_ins(modules)
        with _reading():
            texts = {
                name: self._describe(x) if is_readable and isinstance(x, Tensor) else _text(x)
                for name, x in values.items()
            }
        unequal = _unequal(share(self._group, texts))
        rounded = {name: _plain(values.get(name)) for name in unequal if name not in weights}
        firsts = broadcast(rounded, self._group)
        own = [
            name
            for name, holders in unequal.items()
            if self._group.rank() in holders and not _is_close(rounded.get(name), firsts.get(name))
        ]
        for rank, names in enumerate(share(self._group, own)):
            if names:
                kind = "buffers" if names[0] in buffers else "attributes"
                raise ValueError(
                    f"{operation}: ranks 0 and {rank} disagree on {len(names)} "
                    f"{'weights' if names[0] in weights else kind}, such as {names[0]}. Load and "
                    "change them alike on every rank, seed the ranks alike before new ones are "
                    "made, and average the gradients before a step, as DDP does. An attribute "
                    "that is meant to be each rank's own needs a leading underscore"
                )

    def _common_constants(self, model: nn.Module, modules: list[nn.Module]) -> dict[str, Any]:
        """By name. A hook may have written to one on some ranks only."""
        constants = self._constants.read(modules)
        names = names_of(constants, model)
        common = set.intersection(*map(set, share(self._group, list(names.values()))))
        self._constants.keep({place for place, name in names.items() if name in common})
        return {names[place]: x for place, x in constants.items() if names[place] in common}

    def _describe(self, whole: Tensor) -> str:
        """Empty if it is not at hand. Unlike a digest, the same for any strides and device."""
        texts = []
        for x in self._at_hand([whole]):
            values = sample(x.contiguous()).clone(memory_format=torch.contiguous_format)
            code = zlib.crc32(values.cpu().view(torch.uint8).numpy().data)
            texts.append(f"{x.dtype}{list(x.shape)} {code} {total(x).item()}")
        return "; ".join(texts)

    def _at_hand(self, tensors: Iterable[Any]) -> Iterator[Tensor]:
        """The dense tensors that hold the values of those that every rank has whole."""
        for x in tensors:
            if x is None or x.is_meta or not SHARD_MARKS.isdisjoint(x.__dict__):
                continue
            if type(x) not in _PLAIN and has_own_dispatch(x):
                yield from self._at_hand(self._inner(x))
            elif x.layout is not torch.strided:
                yield x.to_sparse_coo().coalesce().values()
            elif not x.is_nested and x.untyped_storage().nbytes():  # Offloading may free that.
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


def _has_stand_ins(modules: list[nn.Module]) -> bool:
    """diffusers' offloading to disk leaves uninitialised tensors in the weights' place."""
    registries = [m.__dict__["_diffusers_hook"] for m in modules if "_diffusers_hook" in m.__dict__]
    groups = (getattr(hook, "group", None) for x in registries for hook in x.hooks.values())
    return any(getattr(group, "offload_to_disk_path", None) for group in groups)


def _text(x: Any) -> str:
    return "" if isinstance(x, Tensor) else repr(fingerprints({"": x}))


def _unequal(ranks: list[dict[str, str]]) -> dict[str, list[int]]:
    """By name, the ranks whose text differs from the first that is not empty."""
    unequal = {}
    for name in dict.fromkeys(chain(*ranks)):
        texts = [(rank, x.get(name)) for rank, x in enumerate(ranks) if x.get(name) != ""]
        if differing := [rank for rank, text in texts if text != texts[0][1]]:
            unequal[name] = differing
    return unequal


def _plain(x: Any) -> Tensor | None:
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
