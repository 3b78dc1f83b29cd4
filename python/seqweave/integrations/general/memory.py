"""What saves memory in any model's blocks: feed-forwards in tiles, and attention that runs once."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from seqweave.integrations.checkpoints import CHECKPOINTERS, keeping_attention
from seqweave.integrations.common import Split
from seqweave.integrations.general.rowwise import flaws_on_rows
from seqweave.integrations.notices import Notices
from seqweave.integrations.patching import Patch, package_of
from seqweave.integrations.proof import SHORTEST
from seqweave.integrations.row_tiles import RowTiles, needs_tiles, obstacle_in
from seqweave.integrations.settings import modules_of
from seqweave.randomness import rank_stream
from seqweave.sharded import Sharded, runs
from seqweave.sharded.tensor import local, placed
from seqweave.torch_private import hook_tables

_LIBRARIES = "diffusers", "peft", "torch", "transformers"


def patch_for_memory(
    model: nn.Module, split: Split, blocks: list[nn.Module], notices: Notices
) -> None:
    for module in dict.fromkeys(x for block in blocks for x in _feed_forwards(block)):
        if module not in blocks:
            _Tiled(model, split, module, notices)
    for module in modules_of(model) if split.keep_attention else ():
        for name in CHECKPOINTERS:
            checkpoint = Patch.beneath(vars(module).get(name))
            # A function of the user's may look at the block that it is given.
            if package_of(getattr(checkpoint, "func", checkpoint)) in _LIBRARIES:
                _Keeping(model, split, module, name)


def _feed_forwards(block: nn.Module) -> Iterator[nn.Module]:
    """The children that narrow the tokens back to the width at which they took them."""
    for child in block.children():
        layers = [x for x in child.modules() if isinstance(x, nn.Linear)]
        narrows = (x.in_features > x.out_features == layers[0].in_features for x in layers)
        if any(narrows) and not hasattr(child, "processor"):
            yield child


class _Keeping(Patch):
    def __init__(self, model: nn.Module, split: Split, module: nn.Module, name: str) -> None:
        super().__init__(model, split)
        self.replace(module, name, self.checkpoint)

    def checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None or torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        return keeping_attention(self.original, *args, **kwargs)


class _Tiled(Patch):
    """A feed-forward of the libraries' own parts, which is proved to treat each row by itself."""

    def __init__(self, model: nn.Module, split: Split, module: nn.Module, notices: Notices) -> None:
        super().__init__(model, split)
        self.module, self.notices = module, notices
        self._is_rowwise: bool | None = None
        self.replace(module, "forward", self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and isinstance(args[0], Sharded)
        if self.model is None or torch.compiler.is_compiling() or not is_usual:
            return self.original(*args, **kwargs)
        x = args[0]
        sizes = runs.sizes(x.cut.runs, x.cut.ranks.size)
        if x.ndim != 3 or x.cut.dim != 1 or not needs_tiles(x.rows, sizes):
            return self.original(x)
        if (reason := self._obstacle(x)) is not None:
            self.notices.untiled(type(self.module).__name__, reason)
            return self.original(x)
        rows = local(x)
        with rank_stream(x.cut.ranks.rank):
            tiles = RowTiles(self.module, rows)
            (output,) = tiles.apply(lambda _, parts: [self.original(parts[0])], [rows])
        return placed(output, x.cut)

    def _obstacle(self, x: Sharded) -> str | None:
        parts = modules_of(self.module)
        is_hooked = any(any(hook_tables(part)) for part in (None, *parts[1:]))
        forwards = [getattr(self.original, "__func__", None)]
        forwards += [vars(part).get("forward", type(part).forward) for part in parts[1:]]
        if is_hooked or any(package_of(forward) not in _LIBRARIES for forward in forwards):
            return "it has hooks, or code that is not the libraries' own"
        if any(type(weight) is not nn.Parameter for weight in self.module.parameters()):
            return "its weights are quantized or sharded"
        draws = any(part.training and getattr(part, "p", 0) for part in parts)
        if draws and runs.has_copies(x.cut.runs):
            return "its dropout needs one mask for the text that all ranks hold"
        if reason := obstacle_in(self.module):
            return reason
        if self._is_rowwise is None:
            with ExitStack() as stack:
                for part in parts:  # Dropout would pass for a flaw.
                    stack.callback(setattr, part, "training", part.training)
                    part.training = False
                found = flaws_on_rows(self.module, self.original, x, ((x,), {}), SHORTEST)
            self._is_rowwise = not found
        return None if self._is_rowwise else "it does not treat each token by itself"
