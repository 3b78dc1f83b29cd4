"""A stock layer, a tile of rows at a time, with no knowledge of what is in it.

Only attention and scans mix tokens, and the layer reaches them through its mask. So it runs in
stages. In each, every tile runs the layer's own forward, is handed its rows of the earlier calls'
results, and is stopped at the next call. That call then runs once, on the whole shard.

    stage 0:  x -> q, k, v        attention        stage 1:  x, attention's output -> y
"""

import copy
import inspect
import threading
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqweave.integrations import row_tiles
from seqweave.integrations.patching import holding, package_of
from seqweave.integrations.row_tiles import SAMPLE, RowTiles
from seqweave.integrations.settings import modules_of
from seqweave.integrations.transformers.edges import Edge
from seqweave.integrations.transformers.forms import (
    OUTPUT,
    Form,
    Forms,
    arguments_of,
    tensors_in,
    token_dim,
)
from seqweave.integrations.transformers.indexed import IndexedForward
from seqweave.integrations.transformers.masks import Mask
from seqweave.integrations.transformers.mixers import MixerMask
from seqweave.integrations.transformers.patch import Inputs
from seqweave.integrations.transformers.private import collected_outputs, collecting
from seqweave.integrations.transformers.temperature import TunedForward
from seqweave.torch_private import forward_hooks_on, hook_tables, tree_flatten, tree_unflatten

_ROUTERS = "router_logits"  # which transformers' hooks collect from inside a layer


class _Running(threading.local):
    def __init__(self) -> None:
        self.is_tile = False


running = _Running()


class _Stop(BaseException):
    """A tile has come to the call that ends its stage."""


class _Stage(NamedTuple):
    results: Sequence[Tensor]
    mix: Callable[..., Tensor] | None  # takes the results for the whole shard; None at the end


def obstacle(layer: nn.Module, named: Inputs, forms: Forms, calls_hooks: bool) -> str | None:
    """Why the layer cannot run in tiles on these arguments."""
    for part in modules_of(layer)[not calls_hooks :]:
        hooks = (hook for table in hook_tables(part) for hook in table.values())
        is_hooked = any(package_of(hook) != "transformers" for hook in hooks)
        forward: Any = vars(part).get("forward")
        if is_hooked or isinstance(inspect.unwrap(forward, stop=_is_edge), Edge):
            return f"its {type(part).__name__} has hooks or added code, or is sharded by itself"
        if TunedForward.fits(part) or IndexedForward.fits(part):
            return f"its {type(part).__name__} reads the tokens' places"
    if any(hook_tables(None)):
        return "all modules have a hook"
    if "hidden_states" in collected_outputs() and (calls_hooks or not forward_hooks_on(layer)):
        return "its hidden states are collected from inside it"
    for name, x in named.items():  # One that is still empty may be this layer's to fill.
        if isinstance(x, list | MutableMapping) and (x or name in forms.arguments):
            return f"it shares {name} with other layers"
    return row_tiles.obstacle_in(layer)


def _is_edge(forward: object) -> bool:
    return isinstance(forward, Edge) and forward.is_live


class TiledLayer:
    """One call of a layer, and a checkpoint's reruns of it. It gives a flat tuple of tensors."""

    after_peak: Callable[..., None] | None = None  # called in backward, when the mixing is done

    def __init__(self, layer: nn.Module, forward: Callable[..., Any], form: Form, rows: int):
        self._layer, self._forward, self._form, self._rows = layer, forward, form, rows
        self._collects = [_ROUTERS] if _ROUTERS in collected_outputs() else []
        self._has_run = False

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        named = arguments_of(self._layer).named(args, kwargs)
        self._given, self._positional = _Nest(named, self._form, self._rows), len(args)
        inputs = self._given.rows_of(named)
        tiles = RowTiles(self._layer, inputs[0])
        self._batch = len(inputs[0])
        while (stage := self._sample(tiles, inputs)).mix is not None:
            mixed = tiles.apply(self._results, inputs)
            node = mixed[0].grad_fn
            if node and self.after_peak and len(inputs) == len(self._given.dims):
                node.register_prehook(self.after_peak)
            inputs.append(stage.mix(*mixed))
            del mixed
        # No one reads what a rerun gives.
        blank = [x.detach() for x in stage.results] if self._has_run else None
        self._has_run = True
        return tiles.apply(self._results, inputs, blank)

    def output(self, results: Sequence[Tensor]) -> Any:
        """What the layer would have given, and left for transformers to collect."""
        count = len(self._found.dims)
        for logits, is_flat in zip(results[count:], self._are_flat, strict=True):
            collected_outputs()[_ROUTERS].append(logits.flatten(0, 1) if is_flat else logits)
        return self._found.filled(results[:count])

    def _sample(self, tiles: RowTiles, inputs: list[Tensor]) -> _Stage:
        """Its `mix` keeps its ties to the weights, such as sinks or a scan's decay."""
        with saved_tensors_hooks(Tensor.detach, lambda x: x), tiles.of(SAMPLE):
            return self._stage(SAMPLE, [tiles.part(x.detach(), SAMPLE) for x in inputs])

    def _results(self, tile: range, parts: list[Tensor]) -> Sequence[Tensor]:
        return self._stage(tile, parts).results

    def _stage(self, tile: range, parts: list[Tensor]) -> _Stage:
        count, reached = len(self._given.dims), []
        answers = iter(parts[count:])

        def meet(mix: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
            if (answer := next(answers, None)) is not None:
                return answer.clone()
            reached.append(_Stage(tensors, mix))
            raise _Stop

        named = self._given.filled([x.clone() for x in parts[:count]])
        named = {name: _intercepted(x, tile, meet) for name, x in named.items()}
        args, kwargs = arguments_of(self._layer).passed(named, self._positional)
        try:
            with collecting(self._collects) as collected, holding(running, "is_tile", True):
                output = self._forward(*args, **kwargs)
        except _Stop:
            return reached.pop()
        self._found = _Nest(output, self._form, len(tile), OUTPUT)
        logits = collected.get(_ROUTERS, [])
        self._are_flat = [x.dim() == 2 for x in logits]
        logits = [x.unflatten(0, (self._batch, -1)) if x.dim() == 2 else x for x in logits]
        return _Stage([*self._found.rows_of(output), *logits], None)


def _intercepted(mask: Any, tile: range, meet: Callable[..., Tensor]) -> Any:
    """A tile's stand-in for a mask, whose attention or scan goes to `meet`."""
    if isinstance(mask, MixerMask):

        def scan(recurrence: Any, tokens: list[Tensor]) -> Tensor:
            return meet(lambda *whole: mask.scan(recurrence, list(whole)), *tokens)

        real = None if mask.real is None else mask.real[:, tile.start : tile.stop]
        return MixerMask(mask.tokens, real, scan)
    if not isinstance(mask, Mask):
        return mask
    twin = copy.copy(mask)
    vars(twin)["attend"] = lambda *qkv, **options: meet(partial(mask.attend, **options), *qkv)
    return twin


class _Nest:
    """Arguments or an output, without the tensors, and where each of those has its rows."""

    def __init__(self, value: Any, form: Form, rows: int, path: tuple[object, ...] = ()) -> None:
        self.dims = [token_dim(form, at, x, rows) for at, x in tensors_in(value, path)]
        self._rows = rows
        leaves, self._spec = tree_flatten(value)
        self._leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def rows_of(self, value: Any) -> list[Tensor]:
        """Its tensors, with their rows in dimension 1. One with none has a length of 1 there."""
        tensors = zip((x for _, x in tensors_in(value)), self.dims, strict=True)
        return [
            x[None, None]
            if dim is None
            else x.movedim(dim, 1)
            if dim
            else x.unflatten(0, (-1, self._rows))
            for x, dim in tensors
        ]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        restored = (
            x[0, 0] if dim is None else x.movedim(1, dim).contiguous() if dim else x.flatten(0, 1)
            for x, dim in zip(tensors, self.dims, strict=True)
        )
        return tree_unflatten(
            [next(restored) if x is Tensor else x for x in self._leaves], self._spec
        )
