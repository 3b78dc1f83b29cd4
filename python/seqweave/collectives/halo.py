"""Padding a shard with its neighbours' rows, and the adjoint, which folds them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives.buffers import Shape, Sizes, resized
from seqweave.collectives.halo_plan import HaloPlan, Run, plan_halo
from seqweave.collectives.handle import Handle
from seqweave.collectives.moves import Move
from seqweave.ranks import transport
from seqweave_ops import backend

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(slots=True)
class _Halo(Move):
    dim: int
    sizes: Sizes
    rank: int
    before: int
    after: int
    mode: str
    value: float = 0

    def empty_output(self, x: Tensor) -> Tensor:
        layout = torch.contiguous_format
        # By strides, since a shard cut from a channels-last tensor is contiguous in no format.
        if x.ndim in _CHANNELS_LAST and x.stride(-1) != 1 and x.stride(1) == 1:
            layout = _CHANNELS_LAST[x.ndim]
        shape = self.output_shape(x.shape)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)

    def _trade(
        self,
        x: Tensor,
        pieces: list[Tensor],
        rows_out: list[int],
        rows_in: list[int],
        group: ProcessGroup,
    ) -> tuple[Tensor, backend.Transfer]:
        """Send `pieces`. Give the rows that will arrive, joined along `dim`, and their transfer."""
        dim, row = self.dim, list(x.shape)
        del row[dim]
        send, recv = x.new_empty((sum(rows_out), *row)), x.new_empty((sum(rows_in), *row))
        if pieces:
            torch.cat(pieces, dim, out=send.movedim(0, dim))
        count = prod(row)
        transfer = transport.all_to_all(
            group, recv, send, [n * count for n in rows_in], [n * count for n in rows_out]
        )
        return recv.movedim(0, dim), transfer

    def _slots(self, padded: Tensor, plan: HaloPlan) -> dict[int, Tensor]:
        if not plan.slots:
            return {}
        pieces = padded.split_with_sizes(list(plan.slots.values()), self.dim)
        return dict(zip(plan.slots, pieces, strict=True))


class Pad(_Halo):
    __slots__ = ()

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        dim, output = self.dim, self.empty_output(x)
        plan = plan_halo(self.sizes, self.rank, self.before, self.after, self.mode)
        slots = self._slots(output, plan)

        def place(run: Run, rows: Tensor) -> None:
            slots[run.at].copy_(_flip(rows, dim) if run.flipped else rows)

        transfer = then = None
        if plan.communicates:
            pieces = [x.narrow(dim, run.start, run.length) for run in plan.outgoing]
            arrived, transfer = self._trade(x, pieces, plan.rows_out, plan.rows_in, group)
            then = _for_each(place, plan.incoming, arrived, dim)
        for run in plan.own:  # while the borders travel
            place(run, x if run.length == x.shape[dim] else x.narrow(dim, run.start, run.length))
        for at in plan.blank:
            slots[at].fill_(self.value)
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return Fold(self.dim, self.sizes, self.rank, self.before, self.after, self.mode)

    def output_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.dim, self.before + shape[self.dim] + self.after)


class Fold(_Halo):
    __slots__ = ()
    adds = True

    def _start(self, x: Tensor, group: ProcessGroup) -> Handle:
        dim, output = self.dim, self.empty_output(x)
        plan = plan_halo(self.sizes, self.rank, self.before, self.after, self.mode)
        slots = self._slots(x, plan)

        def take(run: Run) -> Tensor:
            rows = slots[run.at]
            if run.width > run.length:
                return rows.sum(dim, keepdim=True, dtype=x.dtype)
            return rows.flip(dim) if run.flipped else rows

        def add(run: Run, rows: Tensor) -> None:
            output.narrow(dim, run.start, run.length).add_(rows)

        transfer = then = None
        if plan.communicates:
            pieces = [take(run) for run in plan.incoming]
            arrived, transfer = self._trade(x, pieces, plan.rows_in, plan.rows_out, group)
            then = _for_each(add, plan.outgoing, arrived, dim)
        if plan.own:
            output.copy_(take(plan.own[0]))
        for run in plan.own[1:]:
            add(run, take(run))
        return Handle(output, transfer, then)

    def adjoint(self) -> Move:
        return Pad(self.dim, self.sizes, self.rank, self.before, self.after, self.mode)

    def output_shape(self, shape: Shape) -> Shape:
        return resized(shape, self.dim, shape[self.dim] - self.before - self.after)


def _for_each(
    use: Callable[[Run, Tensor], None], runs: Sequence[Run], arrived: Tensor, dim: int
) -> Callable[[], None]:
    def then() -> None:
        lengths = [run.length for run in runs]
        pieces = (arrived,) if len(runs) == 1 else arrived.split_with_sizes(lengths, dim)
        for run, rows in zip(runs, pieces, strict=True):
            use(run, rows)

    return then


def _flip(rows: Tensor, dim: int) -> Tensor:
    if rows.is_complex():
        return rows.flip(dim)
    # flip knows neither float8 nor the wide unsigned integers.
    return rows.resolve_neg().view(_SAME_WIDTH[rows.itemsize]).flip(dim).view(rows.dtype)
