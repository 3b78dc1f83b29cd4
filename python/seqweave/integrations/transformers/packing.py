"""A padded batch as one packed sample: a stretch of each of its samples, end to end."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

Boundaries = tuple[tuple[int, ...], ...]  # of each sample's documents


@dataclass(frozen=True)
class Packing:
    """In its methods `dim` has the tokens, and the dimension before that has the samples."""

    length: int  # of a padded sample
    stretches: tuple[range, ...]

    @staticmethod
    def around(needed: Tensor) -> "Packing":
        """From each sample's first `needed` token to its last, so that distances stay."""
        length, seen = needed.shape[1], needed.cumsum(1)
        starts, stops = (seen == 0).sum(1), (seen < seen[:, -1:]).sum(1) + 1
        return Packing(length, tuple(map(range, starts.tolist(), stops.tolist())))

    @property
    def total(self) -> int:
        return sum(map(len, self.stretches))

    @property
    def columns(self) -> Tensor:
        """Each packed token's index in its padded sample."""
        return self._places % self.length

    @cached_property
    def _places(self) -> Tensor:
        firsts = (n * self.length + x.start for n, x in enumerate(self.stretches))
        runs = zip(firsts, map(len, self.stretches), strict=True)
        return torch.cat([torch.arange(first, first + n, device="cpu") for first, n in runs])

    def packed(self, x: Tensor, dim: int) -> Tensor:
        """`x` may have one row for all samples."""
        dim, shape = dim % x.dim(), list(x.shape)
        shape[dim - 1] = len(self.stretches)
        rows = x.expand(shape).flatten(dim - 1, dim)
        return rows.index_select(dim - 1, self._places.to(x.device)).unsqueeze(dim - 1)

    def padded(self, x: Tensor, dim: int) -> Tensor:
        """With zeros for the tokens that were left out."""
        batch, before, after = len(self.stretches), x.shape[: dim - 1], x.shape[dim + 1 :]
        rows = x.new_zeros(*before, batch * self.length, *after)
        rows.index_copy_(dim - 1, self._places.to(x.device), x.flatten(dim - 1, dim))
        return rows.unflatten(dim - 1, (batch, self.length))

    def documents(self, padded: Boundaries | None) -> Boundaries | None:
        """Each sample is one, unless the `padded` batch's cut it further."""
        starts = list(accumulate(map(len, self.stretches), initial=0))
        edges = {*starts}
        for start, stretch, own in zip(starts, self.stretches, padded or (), strict=False):
            edges.update(start + edge - stretch.start for edge in own if edge in stretch)
        return (tuple(sorted(edges)),) if len(edges) > 2 else None

    def select(self, columns: Tensor) -> tuple[Tensor, "Packing"]:
        """The packed tokens in these sorted `columns`, and the packing of just those columns."""
        listed = columns.tolist()
        stretches = tuple(
            range(bisect_left(listed, x.start), bisect_left(listed, x.stop)) for x in self.stretches
        )
        selected = Packing(len(listed), stretches)
        numbers = self.padded(torch.arange(self.total, device="cpu")[None], 1)
        return selected.packed(numbers[:, columns], 1)[0], selected
