"""The passes of one step: which lane runs each, and the one gather that gives all lanes all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import all_gather
from seqweave.integrations.diffusers.pending import Backlog
from seqweave.ranks.agreement import agree, share
from seqweave.torch_private import TreeSpec, tree_flatten, tree_unflatten

_ALIGNMENT = 16  # bytes, enough for any dtype


class Form(NamedTuple):
    """How a denoiser nests the tensors of its output."""

    tree: TreeSpec
    is_tensor: tuple[bool, ...]  # for each leaf; the others are None

    @classmethod
    def of(cls, output: Any) -> "Form | None":
        leaves, tree = tree_flatten(output)
        is_tensor = tuple(isinstance(x, Tensor) for x in leaves)
        is_plain = all(x is None or isinstance(x, Tensor) for x in leaves)
        return cls(tree, is_tensor) if is_plain and any(is_tensor) else None


@dataclass
class _Pass:
    lanes: list[int]  # that each hold some of its samples, in order
    count: int  # of tensors in its output
    own: list[Tensor]
    gathered: list[Tensor] = field(default_factory=list)


class Lanes:
    """`across` has one rank of each lane."""

    def __init__(self, across: ProcessGroup, device: torch.device) -> None:
        self.own, self.count = across.rank(), across.size()
        self.backlog = Backlog(self._gather)
        self.have_overlapped = False
        self._across, self._device = across, device
        self._passes: list[_Pass] = []
        self._inputs: dict[str, str] = {}
        self._samples = [0] * self.count

    def idlest_first(self) -> list[int]:
        return sorted(range(self.count), key=self._samples.__getitem__)

    def defer(
        self, shares: Mapping[int, int], form: Form, output: Any, inputs: Mapping[str, str]
    ) -> Any:
        """The whole output, as pending tensors, of a pass whose samples the lanes have `shares` of.

        `output` is this lane's part, if any. The gather checks that all had the same `inputs`.
        """
        own = []
        if self.own in shares:
            if Form.of(output) != form:
                raise ValueError(
                    "the denoiser's output changed its structure between like calls, so its "
                    "guidance passes cannot run side by side. Pass a 1-D group"
                )
            # Copies, as a cache or a CUDA graph may reuse its buffers in the lane's next pass.
            own = [x.clone() for x in tree_flatten(output)[0] if x is not None]
        entry = _Pass(list(shares), sum(form.is_tensor), own)
        self._passes.append(entry)
        self._inputs |= {f"{path} of pass {len(self._passes)}": x for path, x in inputs.items()}
        for lane, samples in shares.items():
            self._samples[lane] += samples
        promises = (
            self.backlog.promise(entry, partial(entry.gathered.__getitem__, index))
            for index in range(entry.count)
        )
        return tree_unflatten([next(promises) if x else None for x in form.is_tensor], form.tree)

    def _gather(self) -> None:
        passes, inputs, self._passes, self._inputs = self._passes, self._inputs, [], {}
        self.have_overlapped |= sum(map(bool, self._samples)) > 1
        self._samples = [0] * self.count
        agree(self._across, "parallel guidance", {"lanes": [x.lanes for x in passes], **inputs})
        received = [iter(x) for x in self._exchange([x for entry in passes for x in entry.own])]
        for entry in passes:
            for _ in range(entry.count):
                pieces = [next(received[lane]) for lane in entry.lanes]
                entry.gathered.append(torch.cat(pieces) if len(pieces) > 1 else pieces[0])

    def _exchange(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Every lane's `tensors`, whatever their number, shapes and dtypes."""
        kinds = share(self._across, [(x.shape, str(x.dtype).split(".")[1]) for x in tensors])
        slots = [[_Slot(shape, getattr(torch, dtype)) for shape, dtype in lane] for lane in kinds]
        sizes = [sum(slot.nbytes for slot in lane) for lane in slots]
        sent = torch.zeros(sizes[self.own], dtype=torch.uint8, device=self._device)
        for view, x in zip(_views(sent, slots[self.own]), tensors, strict=True):
            view.copy_(x)
        received = all_gather(sent, 0, self._across, sizes=sizes, check=False).split(sizes)
        return [_views(buffer, lane) for buffer, lane in zip(received, slots, strict=True)]


class _Slot(NamedTuple):
    shape: list[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def _views(buffer: Tensor, slots: list[_Slot]) -> list[Tensor]:
    pieces = buffer.split_with_sizes([slot.nbytes for slot in slots])
    return [
        piece.view(slot.dtype)[: math.prod(slot.shape)].view(slot.shape)
        for piece, slot in zip(pieces, slots, strict=True)
    ]
