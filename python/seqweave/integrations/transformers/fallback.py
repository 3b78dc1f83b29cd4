"""The general route, for a model or a part of one that cannot run on plain rows."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.general.model import split_module
from seqweave.integrations.general.plan import Plan
from seqweave.integrations.transformers.patch import Forward, Inputs, after_unsplit
from seqweave.torch_private import uncompiled


class Notices:
    """Each is given once for a model."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    @uncompiled
    def on_sharded_tensors(self, what: str, reason: str) -> None:
        if what not in self._given:
            self._given.add(what)
            warnings.warn(
                f"seqweave runs {what} on sharded tensors, because {reason}. That is exact, but "
                "slower, and work that mixes tokens may run whole on every rank. See "
                "docs/transformers.md",
                stacklevel=1,
            )

    @uncompiled
    def holds_logits(self, what: str, reason: str) -> None:
        if (key := f"the logits of {what}") not in self._given:
            self._given.add(key)
            warnings.warn(
                f"seqweave holds {key} for all of a rank's tokens at once, because {reason}. That "
                "is exact, but takes much more memory. See docs/transformers.md",
                stacklevel=1,
            )


class Fallback:
    """Hands the blocks of `module` sharded tensors, from its first run until it is stopped."""

    def __init__(self, module: nn.Module, split: Split) -> None:
        self._stack, self._split = _Stack(module), split.branch()
        self._is_started = False

    @uncompiled
    def start(self) -> None:
        if not self._is_started:
            split_module(self._stack, self._split, Plan())
            self._is_started = True

    def stop(self) -> None:
        self._split.undo()
        self._is_started = False

    def pause(self) -> None:
        """For the rest of an `unsplit` block."""
        if self._is_started:
            self.stop()
            after_unsplit(self.start)

    def run(self, forward: Callable[..., Any], inputs: Inputs) -> Any:
        """On inputs that the ranks have agreed on."""
        self.start()
        return self._stack(partial(forward, **inputs))


class _Stack(nn.Module):
    """Takes the general route's hooks, which would come too late on a module already running."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class General(Forward):
    """A stack of layers that is no text decoder, or is half of an encoder-decoder."""

    def __init__(self, module: nn.Module, split: Split) -> None:
        super().__init__(module, split)
        self._fallback = Fallback(module, split)
        self._fallback.start()

    def call_unsplit(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        self._fallback.pause()
        return self.original(*args, **kwargs)

    def run(self, inputs: Inputs) -> Any:
        with self.split.forward(type(self.module).__name__, inputs, self.module):
            return self._fallback.run(self.original, inputs)
