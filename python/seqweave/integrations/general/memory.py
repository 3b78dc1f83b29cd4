"""What saves memory in any model's blocks: feed-forwards in tiles, and attention that runs once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.integrations.checkpoints import CHECKPOINTERS, keeping_attention
from seqweave.integrations.common import Split
from seqweave.integrations.general.rowwise import flaws_on_rows
from seqweave.integrations.installed import unwrap
from seqweave.integrations.notices import Notices
from seqweave.integrations.patching import Patch, holding, package_of
from seqweave.integrations.proof import SHORTEST
from seqweave.integrations.row_tiles import RowTiles, needs_tiles, obstacle_in
from seqweave.integrations.settings import modules_of
from seqweave.randomness import rank_stream
from seqweave.sharded import Sharded, runs
from seqweave.sharded.meter import on_own_rows
from seqweave.sharded.tensor import local, placed
from seqweave.torch_private import (
    Dropout,
    has_dual_level,
    hook_tables,
    under_functorch,
    without_dispatch_modes,
    writes_to,
)

_LIBRARIES = "diffusers", "peft", "torch", "transformers"


class _Checkpointed(threading.local):
    def __init__(self) -> None:
        self.block: object = None


_checkpointed = _Checkpointed()


def patch_for_memory(
    model: nn.Module, split: Split, blocks: list[nn.Module], notices: Notices
) -> None:
    blocks = [unwrap(block) for block in blocks]
    owners = {x: block for block in blocks for x in _feed_forwards(block)}
    for module, block in owners.items():
        if module not in blocks:
            _Tiled(model, split, module, block, notices)
    for module in modules_of(model):
        for name in CHECKPOINTERS:
            checkpoint = Patch.beneath(vars(module).get(name))
            # A function of the user's may look at the block that it is given.
            if package_of(getattr(checkpoint, "func", checkpoint)) in _LIBRARIES:
                _Checkpointer(model, split, module, name)


def _feed_forwards(block: nn.Module) -> Iterator[nn.Module]:
    """The children that narrow the tokens back to the width at which they took them."""
    for child in block.children():
        layers = [x for x in child.modules() if isinstance(x, nn.Linear)]
        narrows = (x.in_features > x.out_features == layers[0].in_features for x in layers)
        if any(narrows) and not hasattr(child, "processor"):
            yield child


class _Checkpointer(Patch):
    def __init__(self, model: nn.Module, split: Split, module: nn.Module, name: str) -> None:
        super().__init__(model, split)
        self.replace(module, name, self.checkpoint)

    def checkpoint(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.model is None or torch.compiler.is_compiling():
            return self.original(block, *args, **kwargs)
        run = partial(_as_checkpointed, block)
        if self.split.keep_attention:
            return keeping_attention(self.original, run, *args, **kwargs)
        return self.original(run, *args, **kwargs)


def _as_checkpointed(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with holding(_checkpointed, "block", block):
        return block(*args, **kwargs)


class _Tiled(Patch):
    """A feed-forward of the libraries' own parts, which is proved to treat each row by itself.

    Backward runs the tiles again, on the module as it is by then. Only a checkpoint of the user's
    allows that: diffusers, for one, takes LoRA's scale back when a forward ends.
    """

    def __init__(
        self, model: nn.Module, split: Split, module: nn.Module, block: nn.Module, notices: Notices
    ) -> None:
        super().__init__(model, split)
        self.module, self.block, self.notices = module, block, notices
        self._proved: dict[tuple[tuple[nn.Module, bool], ...], bool] = {}  # by parts and modes
        self.replace(module, "forward", self.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and isinstance(args[0], Sharded)
        if self.model is None or torch.compiler.is_compiling() or not is_usual:
            return self.original(*args, **kwargs)
        x = args[0]
        if torch.is_grad_enabled() and _checkpointed.block is not self.block:
            return self.original(x)
        sizes = runs.sizes(x.cut.runs, x.cut.ranks.size)
        if x.ndim != 3 or x.cut.dim != 1 or not needs_tiles(x.rows, sizes):
            return self.original(x)
        with on_own_rows(0):
            reason = self._obstacle(x)
        if reason is not None:
            self.notices.untiled(type(self.module).__name__, reason)
            return self.original(x)
        rows = local(x)
        with rank_stream(x.cut.ranks.rank), on_own_rows(x.cut.ranks.size):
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
        is_checkpointed = _checkpointed.block is self.block
        if is_checkpointed and package_of(type(self.block).forward) not in _LIBRARIES:
            return "its block, which is not the libraries' own, might change it before backward"
        if has_dual_level() or under_functorch():
            return "torch.func or a forward-mode derivative follows it"
        if any(type(weight) is not nn.Parameter for weight in self.module.parameters()):
            return "its weights are quantized or sharded"
        if any(True for _ in self.module.buffers()):
            return "it has buffers, which each tile might change"
        draws = any(part.training and getattr(part, "p", 0) for part in parts)
        if draws and not is_checkpointed:  # A reentrant checkpoint may rerun it with no tiles.
            return "it has dropout, outside its block's checkpoint"
        if draws and runs.has_copies(x.cut.runs):
            return "its dropout needs one mask for the text that all ranks hold"
        if reason := obstacle_in(self.module):
            return reason
        if (key := tuple((part, part.training) for part in parts)) not in self._proved:
            self._proved[key] = self._is_rowwise(x)
        return None if self._proved[key] else "it does not treat each token by itself"

    def _is_rowwise(self, x: Sharded) -> bool:
        def run(rows: Tensor) -> Tensor:
            writes, output = writes_to(rows), self.original(rows)
            if not isinstance(output, Tensor) or writes_to(rows) != writes:
                raise ValueError("a tile must give one tensor, and leave its input as it is")
            return output

        with (
            without_dispatch_modes(),
            torch.inference_mode(False),  # Its tensors count no writes.
            torch.no_grad(),  # The parts have stock backwards.
            torch.random.fork_rng(devices=[]),
            ExitStack() as stack,
        ):
            for part in self.module.modules():
                if isinstance(part, Dropout):  # It would pass for a flaw.
                    stack.enter_context(holding(part, "training", False))
            try:
                return not flaws_on_rows(self.module, run, x, ((x,), {}), SHORTEST)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):  # as from a layer that is sized by the tokens
                return False
