"""What a decoder's checkpoints become: tiled, offloaded, and with attention run once."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint
from transformers import GradientCheckpointingLayer

from seqweave.integrations.checkpoints import CHECKPOINTERS, keeping_attention
from seqweave.integrations.common import Split
from seqweave.integrations.installed import unwrap
from seqweave.integrations.notices import Notices
from seqweave.integrations.offloading import Offloading
from seqweave.integrations.row_tiles import RowTiles, needs_tiles, obstacle_in
from seqweave.integrations.transformers.forms import Forms, arguments_of
from seqweave.integrations.transformers.patch import Inputs, StandIn, is_unsplit
from seqweave.integrations.transformers.private import offloads
from seqweave.integrations.transformers.tiled_layer import TiledLayer, obstacle, running
from seqweave.integrations.transformers.tokens import Tokens
from seqweave.integrations.transformers.views import View, current, seeing, sees_whole
from seqweave.torch_private import children_of, uncompiled


class Checkpoints:
    """Of one decoder. Every forward renews them, since enabling checkpoints replaces them."""

    def __init__(self, split: Split, notices: Notices) -> None:
        self.keeps_attention, self.notices = split.keep_attention, notices
        self.offloading = Offloading()
        self.forms: Forms | None = None
        self.tokens: Tokens | None = None  # during a forward on plain rows
        self.has_tiled = False  # a layer, in this forward
        self._placed: dict[tuple[nn.Module, str], _Part] = {}

    @uncompiled
    def renew(self, forms: Forms) -> None:
        self.forms, self.has_tiled = forms, False
        wanted: dict[tuple[nn.Module, str], type[_Part]] = {
            (module, name): _Checkpointer
            for module in forms.callers
            for name in CHECKPOINTERS
            if vars(module).get(name) is not None
        }
        enabled = [x for x, _ in wanted if vars(x).get("gradient_checkpointing", True)]
        if enabled:
            layers = (x for x in enabled if isinstance(x, GradientCheckpointingLayer))
            wanted |= {(module, "forward"): _WithoutGradients for module in layers}
            ends = filter(forms.is_one_to_one, children_of(forms.decoder).values())
            wanted |= {(module, "forward"): _TiledEnd for module in ends}
        for place in self._placed.keys() - wanted.keys():
            self._placed.pop(place).remove()
        for place, kind in wanted.items():
            if place not in self._placed or not self._placed[place].is_in_place:
                self._placed[place] = kind(*place)
                self._placed[place].owner = self

    def clear(self) -> None:
        while self._placed:
            self._placed.popitem()[1].remove()

    def rows_to_tile(self, args: tuple[Any, ...]) -> int | None:
        """This rank's count of each sample's tokens, if a module with `args` is to run in tiles."""
        tokens, states = self.tokens, args[0] if args else None
        if tokens is None or tokens.layout is None or not isinstance(states, Tensor):
            return None
        sizes = tokens.layout.sizes
        is_long = states.dim() > 2 and needs_tiles(states, sizes)
        return sizes[tokens.group.rank] if is_long else None

    def tiled(
        self, module: nn.Module, forward: Any, args: Any, kwargs: Inputs, calls_hooks: bool
    ) -> TiledLayer | None:
        """If it is not, and the shard is long, one warning says why."""
        rows, forms, layer = self.rows_to_tile(args), self.forms, unwrap(module)
        if rows is None or forms is None:
            return None
        reason: str | None = "not all of its outputs have a row for each token"
        if sees_whole():
            reason = "it has added code, which gets sharded tensors"
        elif forms.gives_rows(layer):
            reason = obstacle(layer, arguments_of(layer).named(args, kwargs), forms, calls_hooks)
        if reason is not None:
            self.notices.untiled(type(layer).__name__, reason)
            return None
        self.has_tiled = True
        return TiledLayer(layer, forward, forms.of[layer], rows)


class _Part(StandIn):
    owner: Checkpoints

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph plans its own memory.
        is_compiled = torch.compiler.is_compiling() and current.view is None
        if is_compiled or not self.is_live or is_unsplit():
            return self.original(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _TiledEnd(_Part):
    """Such as the last norm, whose copies in fp32 would be the peak."""

    @uncompiled
    def run(self, *args: Any, **kwargs: Any) -> Any:
        rows = self.owner.rows_to_tile(args)
        is_usual = len(args) == 1 and not kwargs and type(args[0]) is Tensor and not sees_whole()
        if rows is None or not is_usual or not self.owner.has_tiled:
            return self.original(*args, **kwargs)
        if children_of(self.module) or obstacle_in(self.module):
            return self.original(*args, **kwargs)
        tiles = RowTiles(self.module, args[0])
        return tiles.apply(lambda _, parts: [self.original(parts[0].contiguous())], args)[0]


class _WithoutGradients(_Part):
    """A layer's forward, which then skips its checkpoint. It must fit wherever training does."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or running.is_tile:
            return self.original(*args, **kwargs)
        return self._in_tiles(args, kwargs)

    @uncompiled
    def _in_tiles(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        tiled = self.owner.tiled(self.module, self.original, args, kwargs, calls_hooks=False)
        return tiled.output(tiled(*args, **kwargs)) if tiled else self.original(*args, **kwargs)


class _Checkpointer(_Part):
    """Stands for `checkpoint(function, *args)`."""

    @uncompiled
    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if running.is_tile:  # of a layer round this one
            return function(*args, **kwargs)
        owner, checkpoint = self.owner, self.original
        tiled = self._tiled(function, args, kwargs)
        if tiled is not None:
            function = partial(tiled, **getattr(function, "keywords", {}))
        if (view := current.view) is not None:
            function = partial(_seen_as, [view], replace(view, look_again=None), function)
        with ExitStack() as stack:
            if offloads(checkpoint) and all(type(x) is Tensor for x in args[:1]):
                checkpoint = partial(torch_checkpoint, **checkpoint.keywords)
                offloaded = owner.offloading.next_checkpoint()
                stack.enter_context(offloaded.saving())
                if tiled is not None:
                    offloaded.fetches_at_once, tiled.after_peak = False, offloaded.fetch_earlier
            if owner.keeps_attention:
                checkpoint = partial(keeping_attention, checkpoint)
            output = checkpoint(function, *args, **kwargs)
        return output if tiled is None else tiled.output(output)

    def _tiled(self, function: Any, args: Any, kwargs: Inputs) -> TiledLayer | None:
        forward, calls_hooks = function, True
        if isinstance(function, partial):
            forward, kwargs = partial(function.func, *function.args), function.keywords | kwargs
            calls_hooks = function.args != (unwrap(self.module),)
        return self.owner.tiled(self.module, forward, args, kwargs, calls_hooks)


def _seen_as(
    first: list[View], then: View, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The first run moves the forward's own seed on. Each rerun starts where that one did."""
    with seeing(first.pop() if first else replace(then)):
        return function(*args, **kwargs)
