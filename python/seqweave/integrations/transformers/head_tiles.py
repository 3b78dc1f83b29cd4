"""What follows from a head's logits, and its gradients, a tile of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from seqweave.backward_graph import gradients_past_hooks, leaves_from, refuse_graph
from seqweave.integrations.row_tiles import FEWEST_ROWS, GradientSums, tiles_of
from seqweave.integrations.transformers.lone_head import Forward, LoneHead
from seqweave.randomness import next_seed, seeded_stream
from seqweave.torch_private import inner_saving_hooks, uncompiled

# Of a tile's logits in fp32. Each tile also adds up a gradient of the head's size, so it must be
# long. A CPU's products are slow enough to hide that behind an eighth as many tokens.
TILE_BYTES = 2**30
_NAME = "a head that seqweave runs in tiles"

Tile = tuple[slice, slice]  # samples and tokens
Work = Callable[[Forward, Tensor, Tensor], Tensor]  # of the head, a tile's states and its targets


def tile_tokens(model: Any, device: torch.device) -> int:
    """The most that a tile has, over all samples."""
    most = TILE_BYTES // (4 * model.config.get_text_config().vocab_size)
    return max(1, min(most // 8, FEWEST_ROWS) if device.type == "cpu" else most)


def _tiles_in(targets: Tensor, most: int) -> list[Tile]:
    batch, length = targets.shape
    runs = product(tiles_of(batch, most), tiles_of(length, most // max(batch, 1)))
    return [(slice(x.start, x.stop), slice(y.start, y.stop)) for x, y in runs]


@uncompiled
def sum_over_tiles(head: LoneHead, work: Work, targets: Tensor) -> Tensor:
    """Of a `work` that gives one number. Its gradients are taken at once, and scaled later."""
    tiles = _Tiles(head, work, targets)
    tensors = tiles.tensors()
    # What underflows or overflows in fp16 depends on the loss scale, which only backward knows.
    is_fp16 = torch.float16 in (tiles.autocast_dtype, *(x.dtype for x in tensors))
    if is_fp16 or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return _Repeated.apply(tiles, *tensors)
    return _Scaled.apply(tiles, *tensors)


@uncompiled
def for_each_token(head: LoneHead, work: Work, targets: Tensor) -> Tensor:
    """Of a `work` that gives [b, t, ...]. Backward must repeat it, to weigh each token."""
    tiles = _Tiles(head, work, targets)
    return _Repeated.apply(tiles, *tiles.tensors())


class _Tiles:
    def __init__(self, head: LoneHead, work: Work, targets: Tensor) -> None:
        self._head, self._work, self._targets = head, work, targets
        self._tiles = _tiles_in(targets, head.most)
        self._unlent: list[Tensor] = []  # weights that are read outside their own modules
        self._device, self._seed = "cpu", next_seed()
        self.autocast_dtype: torch.dtype | None = None

    def tensors(self) -> list[Tensor]:
        """All that the result depends on, with the hidden states first."""
        states, *weights = lent = self._head.lent()
        self._device = states.device.type
        if torch.is_autocast_enabled(self._device):
            self.autocast_dtype = torch.get_autocast_dtype(self._device)
        if torch.is_grad_enabled():
            with self._running([x.detach() for x in weights]) as head:
                first = self._tiles[0][0], slice(1)
                value = self._work(head, states.detach()[first], self._targets[first])
            self._unlent = leaves_from(value.grad_fn)
        return [*lent, *self._unlent]

    def values(self, tensors: Sequence[Tensor]) -> Tensor:
        states, *weights = self._lent_among(tensors)
        with self._running(weights) as head:
            parts = [self._work(head, states[x], self._targets[x]) for x in self._tiles]
        if parts[0].dim() == 0:
            return torch.stack(parts).sum()
        values = parts[0].new_empty(*self._targets.shape, *parts[0].shape[2:])
        for tile, part in zip(self._tiles, parts, strict=True):
            values[tile] = part
        return values

    def gradients(
        self, tensors: Sequence[Tensor], needed: Sequence[bool], given: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The sum of all values, and the gradients of `tensors` if the values' is `given`."""
        states, *weights = (x.detach() for x in self._lent_among(tensors))
        leaves = [*(x.requires_grad_(y) for x, y in zip(weights, needed[1:], strict=False))]
        leaves += self._unlent
        sums = GradientSums([x for x in leaves if x.requires_grad])
        of_states, totals = torch.empty_like(states) if needed[0] else None, []
        with torch.enable_grad(), self._running(weights) as head:
            for tile in self._tiles:
                rows = states[tile].requires_grad_(needed[0])
                value = self._work(head, rows, self._targets[tile])
                part = given if given is None or given.dim() == 0 else given[tile]
                sources = [*sums.weights, *([rows] if needed[0] else [])]
                with torch.autocast(self._device, enabled=False):  # as in any backward
                    found = gradients_past_hooks(value, sources, part)
                if of_states is not None:
                    of_states[tile] = cast(Tensor, found.pop())
                sums.add(found)
                totals.append(value.detach().sum())
                del found  # It is as large as the head.
        summed = iter(sums.totals())
        of_weights = [next(summed) if x.requires_grad else None for x in leaves]
        return torch.stack(totals).sum(), [of_states, *of_weights]

    def _lent_among(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors[: len(tensors) - len(self._unlent)]

    @contextmanager
    def _running(self, weights: Sequence[Tensor]) -> Iterator[Forward]:
        dtype = self.autocast_dtype
        with (
            self._head.using(weights) as head,
            seeded_stream(self._seed),
            # Its cache would keep casts of the weights until the caller's autocast ends.
            torch.autocast(self._device, dtype, enabled=dtype is not None, cache_enabled=False),
            # A caller's hooks would offload the logits, or take a tile's backward for the step's.
            inner_saving_hooks(lambda x: x.detach(), lambda x: x),
        ):
            yield head


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, *tensors: Tensor) -> Tensor:
        total, gradients = tiles.gradients(tensors, ctx.needs_input_grad[1:], None)
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        refuse_graph(_NAME)
        return None, *(x if x is None else x * scale.to(x.device) for x in ctx.saved_tensors)


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, *tensors: Tensor) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(*tensors)
        return tiles.values(tensors)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        refuse_graph(_NAME)
        with torch.random.fork_rng(devices=[]):  # These draws were counted in the forward.
            _, gradients = ctx.tiles.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], given)
        return None, *gradients
