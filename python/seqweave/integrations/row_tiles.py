"""Work that treats each token by itself runs on a tile of rows at a time, to bound its memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.utils.parametrize import is_parametrized

from seqweave.backward_graph import gradients_past_hooks, leaves_from, refuse_graph
from seqweave.integrations.settings import modules_of
from seqweave.integrations.unread import skipping_unread
from seqweave.plan.rows import consecutive, shard_sizes
from seqweave.randomness import next_seed, seeded_stream
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import SHARD_MARKS, own_parameters, without_dispatch_modes

FEWEST_ROWS = 2048  # over which reading the weights is spread. A CPU needs no more.
_ELEMENTS_ON_GPU = 1 << 27  # of a tile's hidden states. With less, a GPU waits for the host.
SAMPLE = range(2)  # rows whose run shows what a tile's will do

# From a tile and its part of each input to the results. All have their rows in dimension 1.
Run = Callable[[range, list[Tensor]], Sequence[Tensor]]


def tiles_of(rows: int, most: int) -> list[range]:
    """As few as will do, and of even sizes."""
    return consecutive(shard_sizes(rows, max(1, -(-rows // max(most, 1)))))


class GradientSums:
    """Of some weights, over tiles. Returned once, they fire DDP's and FSDP's hooks once."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._sums: list[Tensor | None] = [None] * len(weights)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        for index, (total, x) in enumerate(zip(self._sums, gradients, strict=True)):
            if x is not None and total is not None:
                total.add_(x)
            elif x is not None:  # Many sums in bf16 would lose bits.
                self._sums[index] = x.to(at_least_fp32(x.dtype), copy=True)

    def totals(self) -> list[Tensor | None]:
        """Each in at least fp32, which autograd casts to its weight's dtype."""
        return self._sums


def most_rows(width: int, device: torch.device) -> int:
    """In a tile of a layer, over all samples."""
    return max(0 if device.type == "cpu" else _ELEMENTS_ON_GPU // width, FEWEST_ROWS)


def needs_tiles(like: Tensor, sizes: Sequence[int]) -> bool:
    """Whether any rank has more than a tile. `like` is [B, rows, width], and `sizes` their rows."""
    is_long = like.shape[0] * max(sizes) > most_rows(like.shape[-1], like.device)
    return is_long and min(sizes) > len(SAMPLE)


def obstacle_in(module: nn.Module) -> str | None:
    """Ranks have different counts of tiles, so nothing in one may be a collective."""
    parts = modules_of(module)
    tensors = (x for m in parts for own in (own_parameters(m), vars(m)) for x in own.values())
    is_derived = any(isinstance(x, Tensor) and x.grad_fn is not None for x in tensors)
    if is_derived or any(map(is_parametrized, parts)):
        return "its weights follow from others, as under FSDP1 or a parametrization"
    for weight in module.parameters():
        if hasattr(weight, "device_mesh") or not SHARD_MARKS.isdisjoint(vars(weight)):
            return "its weights are sharded while it runs"
    if any(isinstance(x, ProcessGroup) for m in parts for x in vars(m).values()):
        return "a part of it has a process group"
    return None


class RowTiles:
    """Runs a module's code by tiles, and again in backward. A tile draws alike in every run."""

    def __init__(self, module: nn.Module, like: Tensor) -> None:
        """`like` is [B, rows, width]."""
        self._module, self._rows, self._device = module, like.shape[1], like.device.type
        self._tiles = tiles_of(self._rows, most_rows(like.shape[-1], like.device) // len(like))
        self._weights = [x for x in module.parameters() if x.requires_grad]
        self._seed = next_seed()
        self._dtype = torch.get_autocast_dtype(self._device)
        self._autocasts = torch.is_autocast_enabled(self._device)

    def apply(
        self, run: Run, inputs: Sequence[Tensor], blank: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, ...]:
        """`run` on all rows. An input of another length in dimension 1 goes whole to each tile.

        blank: some rows of the results. Then they are not worked out, and are good only for their
        backward.
        """
        results: tuple[Tensor, ...] = _InTiles.apply(
            self, run, blank, len(inputs), *inputs, *self._weights
        )
        return results

    @contextmanager
    def of(self, tile: range) -> Iterator[None]:
        # A cached cast of a weight may be from a run with no gradients.
        with (
            torch.autocast(self._device, self._dtype, self._autocasts, cache_enabled=False),
            seeded_stream(self._seed + tile.start),
        ):
            yield

    def part(self, x: Tensor, tile: range) -> Tensor:
        return x.narrow(1, tile.start, len(tile)) if self._has_rows(x) else x

    def _has_rows(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.shape[1] == self._rows

    def _room_for(self, x: Tensor) -> tuple[int, ...]:
        return len(x), self._rows, *x.shape[2:]

    def _skipping(
        self, run: Run, inputs: Sequence[Tensor], needs: Sequence[bool] | None
    ) -> AbstractContextManager[object]:
        sample = [self.part(x, SAMPLE) for x in inputs]
        with self.of(SAMPLE):
            return skipping_unread(self._module, partial(run, SAMPLE), sample, needs)

    def forward(
        self, run: Run, inputs: Sequence[Tensor], blank: Sequence[Tensor] | None
    ) -> tuple[Tensor, ...]:
        if blank is not None:
            with without_dispatch_modes():  # Selective checkpointing saw no such operators before.
                return tuple(x.new_zeros(()).expand(self._room_for(x)).detach() for x in blank)
        results: list[Tensor] = []
        skipping = self._skipping(run, inputs, None)
        for tile in self._tiles:
            with self.of(tile), skipping:
                parts = run(tile, [self.part(x, tile) for x in inputs])
            results = results or [x.new_empty(self._room_for(x)) for x in parts]
            for result, part in zip(results, parts, strict=True):
                self.part(result, tile).copy_(part)
            del parts, part
        return tuple(results)

    def backward(
        self, run: Run, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Any]
    ) -> list[Tensor | None]:
        """Of the inputs, then of the weights."""
        by_rows: dict[int, Tensor] = {}
        sums = GradientSums([*inputs, *self._weights])

        def differentiate(tile: range) -> None:
            given = zip(inputs, needs, strict=True)
            parts = [self.part(x, tile).detach().requires_grad_(need) for x, need in given]
            with torch.enable_grad(), self.of(tile), skipping:
                pairs = zip(run(tile, parts), grads, strict=True)
            used = [(x, self.part(g, tile)) for x, g in pairs if g is not None and x.requires_grad]
            if not used:
                return
            (roots, starts), leaves = zip(*used, strict=True), [*parts, *self._weights]
            wanted = [x for x in leaves if x.requires_grad]
            if {id(x) for y in roots for x in leaves_from(y.grad_fn)} - {*map(id, wanted)}:
                raise RuntimeError(
                    f"{type(self._module).__name__} runs in tiles, and in backward it reads "
                    "weights that were not its own in the forward. Turn its checkpointing off"
                )
            got = iter(gradients_past_hooks(roots, wanted, starts))
            terms = [next(got) if x.requires_grad else None for x in leaves]
            for index, x in enumerate(inputs):
                if (term := terms[index]) is not None and self._has_rows(x):
                    if index not in by_rows:
                        by_rows[index] = x.new_zeros(x.shape)
                    self.part(by_rows[index], tile).copy_(term)
                    terms[index] = None
            sums.add(terms)

        with torch.random.fork_rng(devices=[]):  # Ranks with more tiles would draw ahead.
            skipping = self._skipping(run, inputs, needs)
            for tile in self._tiles:
                differentiate(tile)
        return [by_rows.get(index, x) for index, x in enumerate(sums.totals())]


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiles: RowTiles, run: Run, blank: Any, count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.tiles, ctx.run = tiles, run
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count])
        return tiles.forward(run, tensors[:count], blank)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_graph("a layer that seqweave runs in tiles")
        inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[4 : 4 + len(inputs)]
        return None, None, None, None, *ctx.tiles.backward(ctx.run, inputs, needs, grads)
