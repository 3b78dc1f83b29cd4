"""Moves one of the plan's messages between owners and workers, in either direction."""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention.tracing import traced
from seqweave.plan.messages import Message, Slab
from seqweave.plan.rows import consecutive, count
from seqweave.plan.steps import RankPlan
from seqweave.ranks import transport
from seqweave.tensors import at_least_fp32
from seqweave_ops.layout import ALIGNMENT, SCALED_PEAK, Block, Layout, regions_of, views
from seqweave_ops.packing import AS_THEY_ARE, Flags, Tensors, Transforms, pack, unpack

Widths = tuple[int, int, int]


class Side(NamedTuple):
    """One end's wire buffer, and how many of its elements belong to each peer."""

    layout: Layout
    counts: list[int]


class Route:
    """A message's buffers as one rank sees them. A width of 0 leaves that tensor at home."""

    def __init__(
        self,
        name: str,
        message: Message,
        plan: RankPlan,
        widths: Widths,
        dtype: torch.dtype,
        wire_dtype: torch.dtype,
    ) -> None:
        self.name = name
        self.remote = message.remote and any(
            (slab.q_heads and widths[0]) or (slab.kv_heads and any(widths[1:]))
            for slab in message.slabs
        )
        wire_dtype = wire_dtype if self.remote else dtype
        scaled = wire_dtype != dtype and wire_dtype in SCALED_PEAK
        batch, mine = plan.problem.batch, message.slabs[plan.rank]
        self.rows = count(mine.rows)
        local = Slab(mine.rows, range(len(mine.q_heads)), range(len(mine.kv_heads)))

        def side(runs: list[list[range]], slabs: tuple[Slab, ...]) -> Side:
            blocks = [
                Block(run, slab.q_heads, slab.kv_heads)
                for peer_runs, slab in zip(runs, slabs, strict=True)
                for run in peer_runs
            ]
            layout = Layout(blocks, batch, widths, wire_dtype, scaled)
            spans = consecutive(map(len, runs))
            return Side(layout, [sum(layout.sizes[span.start : span.stop]) for span in spans])

        owner_runs, worker_runs = message.owner_side(plan.rank), message.worker_side(plan.rank)
        self.owner = side(owner_runs, message.slabs)
        self.worker = side(worker_runs, (local,) * len(message.slabs))
        self.slab = Layout([Block(range(self.rows), *local[1:])], batch, widths, dtype)
        lengths = self.rows, batch, len(mine.q_heads), len(mine.kv_heads)
        _, self.regions = regions_of(*lengths, widths, 0)  # of the slab

        runs = list(chain(*worker_runs))
        self.repeats_rows = sum(map(len, runs)) > self.rows
        # The usual case: the worker's wire buffer is its slab, with no copy between them.
        self.in_place = wire_dtype == dtype and runs == consecutive(map(len, runs))
        # A slab that stays, and is one piece of the owner's tensors, needs no buffer.
        own = owner_runs[plan.rank]
        self.at_home: list[tuple[int, tuple[int, ...], int, int]] = []  # tensor, shape, row, head
        if not self.remote and own and own == consecutive(map(len, own), own[0].start):
            heads = mine.q_heads, mine.kv_heads, mine.kv_heads
            self.at_home = [
                (piece.tensor, piece.data.shape, own[0].start, heads[piece.tensor].start)
                for piece in self.slab.pieces
            ]

    def home_views(self, tensors: Tensors) -> Tensors:
        """The slab within the owner's `tensors`."""
        slab: list[Tensor | None] = [None, None, None]
        for index, shape, row, head in self.at_home:
            x = tensors[index]
            if x is not None and x.shape != shape:  # One torch call, where slicing takes two.
                strides = x.stride()
                offset = x.storage_offset() + row * strides[1] + head * strides[2]
                x = x.as_strided(shape, strides, offset)
            slab[index] = x
        return slab[0], slab[1], slab[2]


@lru_cache(maxsize=32)
def routes(
    plan: RankPlan, dtype: torch.dtype, wire_dtype: torch.dtype, grads: Flags | None = None
) -> dict[Message, Route]:
    """Forward's routes, or backward's where `grads` says which of q, k and v need a gradient."""
    q, k, v = plan.problem.widths
    prefix, wanted = ("", (True, True, True)) if grads is None else ("grad ", grads)
    directions = [
        ("in", plan.inbound, (q * wanted[0], k * wanted[1], v * wanted[2])),
        ("out", plan.outbound, (v, 0, 0)),
    ]
    return {
        message: Route(f"{prefix}{name} {index}", message, plan, widths, dtype, wire_dtype)
        for name, messages, widths in directions
        for index, message in enumerate(messages)
    }


@lru_cache(maxsize=16)
def output_routes(
    plan: RankPlan, dtype: torch.dtype, wire_dtype: torch.dtype
) -> dict[Message, Route]:
    """By which backward takes the output to workers that have not kept it."""
    widths = plan.problem.widths[2], 0, 0
    return {
        message: Route(f"out {index}", message.reversed(), plan, widths, dtype, wire_dtype)
        for index, message in enumerate(plan.outbound)
    }


class Exchange:
    """The messages that one pass has in flight."""

    def __init__(
        self, group: ProcessGroup | None, device: torch.device, views_inputs: bool
    ) -> None:
        """With `views_inputs`, a slab may be a view of the caller's tensors."""
        self._group = group
        self._device = device
        self._views_inputs = views_inputs
        self._pending: dict[Route, Callable[[], Tensor]] = {}
        self._suitable: dict[int, bool] = {}  # by the id of an input
        self._at_home: dict[Route, Tensors] = {}

    def send_to_workers(
        self, route: Route, tensors: Tensors, transforms: Transforms = AS_THEY_ARE
    ) -> None:
        if route.at_home and self._can_be_viewed(route, tensors, transforms):
            self._at_home[route] = route.home_views(tensors)
            return
        with traced("pack", route.name):
            buffer = pack(route.owner.layout, tensors, transforms, device=self._device)
        self._start(route, buffer, route.owner, route.worker)

    def receive_slab(self, route: Route) -> Tensors:
        if route in self._at_home:
            return self._at_home.pop(route)
        buffer = self._wait(route)
        if route.in_place:
            return views(buffer, route.regions)
        with traced("unpack", route.name):
            layout, adds = route.slab, route.repeats_rows
            if adds:
                slab = buffer.new_zeros(layout.numel, dtype=at_least_fp32(layout.dtype))
            else:
                slab = buffer.new_empty(layout.numel, dtype=layout.dtype)
            tensors = views(slab, route.regions)
            unpack(route.worker.layout, buffer, tensors, (adds, adds, adds))
            return (
                tensors
                if slab.dtype is layout.dtype
                else views(slab.to(layout.dtype), route.regions)
            )

    def send_to_owners(self, route: Route, tensors: Tensors) -> None:
        if route.at_home:
            self._at_home[route] = tensors
            return
        only, layout = tensors[0], route.slab if route.in_place else route.worker.layout
        if (
            route.in_place
            and only is not None
            and (only.numel(), only.dtype) == (layout.numel, layout.dtype)
            and (only if layout.batch == 1 else only.transpose(0, 1)).is_contiguous()
        ):
            buffer = only.as_strided((layout.numel,), (1,))
        else:
            with traced("pack", route.name):
                buffer = pack(layout, tensors, device=self._device)
        del tensors, only  # Sums in fp32 make room for the buffer that receives.
        self._start(route, buffer, route.worker, route.owner)

    def receive_into(self, route: Route, tensors: Tensors, add: Flags) -> None:
        if route.at_home:
            with traced("unpack", route.name):
                targets, slab = route.home_views(tensors), self._at_home.pop(route)
                for target, x, adds in zip(targets, slab, add, strict=True):
                    if target is not None and x is not None and not x.is_set_to(target):
                        (target.add_ if adds else target.copy_)(x)
            return
        buffer = self._wait(route)
        with traced("unpack", route.name):
            unpack(route.owner.layout, buffer, tensors, add)

    def _can_be_viewed(self, route: Route, tensors: Tensors, transforms: Transforms) -> bool:
        for index, *_ in route.at_home:
            if (key := id(x := tensors[index])) not in self._suitable:
                self._suitable[key] = (
                    self._views_inputs and x is not None and _suits_kernels(x, route)
                )
            if transforms[index] is not None or not self._suitable[key]:
                return False
        return True

    def _start(self, route: Route, send: Tensor, source: Side, target: Side) -> None:
        if self._group is None or not route.remote:
            self._pending[route] = lambda: send
            return
        with traced("start", route.name):
            recv = send.new_empty(target.layout.numel)
            handle = transport.all_to_all(self._group, recv, send, target.counts, source.counts)
        self._pending[route] = handle.wait

    def _wait(self, route: Route) -> Tensor:
        wait = self._pending.pop(route)
        if not route.remote:
            return wait()
        with traced("wait", route.name):
            return wait()


def _suits_kernels(x: Tensor, route: Route) -> bool:
    *strides, last = x.stride()
    if x.dtype != route.slab.dtype or last != 1 or not all(strides) or x.is_neg():
        return False
    return x.is_cpu or not any(n * x.itemsize % ALIGNMENT for n in (*strides, x.storage_offset()))
