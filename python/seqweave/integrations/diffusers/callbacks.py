"""Callbacks and interrupts, which may happen on some of a pipeline's ranks only."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from seqweave.integrations.common import IN_MODEL, Split
from seqweave.integrations.diffusers.noise import random_state
from seqweave.integrations.diffusers.private import INTERRUPT, execution_device
from seqweave.integrations.fingerprint import number_of
from seqweave.ranks.agreement import agree, share

_ON_STEP_END, _LEGACY = "callback_on_step_end", "callback"
_TENSORS, _INTERVAL = "callback_on_step_end_tensor_inputs", "callback_steps"


def is_callback_option(name: str) -> bool:
    return name.startswith("callback")


class Steps:
    """Keeps the ranks together between the steps of one call. Callbacks run inside `pause`."""

    def __init__(
        self,
        pipeline: Any,
        split: Split,
        pause: Callable[[], AbstractContextManager[Any]],
        generator: Any,
    ) -> None:
        self._pipeline, self._split, self._pause = pipeline, split, pause
        self._generator, self._device = generator, execution_device(pipeline)
        self._in_callback, self._thread = False, threading.get_ident()

    def with_callbacks(self, named: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments, with a callback on every rank if there is one on any."""
        given = [name for name in (_ON_STEP_END, _LEGACY) if named.get(name) is not None]
        tensors = getattr(named.get(_ON_STEP_END), "tensor_inputs", named.get(_TENSORS))
        offer = given, tensors and list(tensors), named.get(_INTERVAL)
        offers = [theirs for theirs in share(self._split.group, offer) if theirs[0]]
        named = dict(named)
        for name in {name for names, _, _ in offers for name in names}:
            named[name] = partial(self._call_back, name, named.get(name))
        if any(names for _, names, _ in offers):
            wanted = {name for _, names, _ in offers for name in names or ["latents"]}
            named[_TENSORS] = sorted(wanted)
        intervals = {interval for names, _, interval in offers if _LEGACY in names}
        if len(intervals) > 1:
            raise ValueError(f"ranks disagree on {_INTERVAL}: {sorted(intervals, key=str)}")
        for interval in intervals:
            named.pop(_INTERVAL, None)
            named |= {} if interval is None else {_INTERVAL: interval}
        return named

    def spread_interrupt(self) -> None:
        """Set `_interrupt` on all ranks if any has it."""
        # All ranks come to the denoising loop's look. A hook's or a thread's may be on one only.
        if self._in_callback or threading.get_ident() != self._thread or IN_MODEL.depth:
            return
        own = bool(getattr(self._pipeline, INTERRUPT, False))
        if (True,) in agree(self._split.group, "a look at the pipeline's interrupt", {}, [own]):
            setattr(self._pipeline, INTERRUPT, True)

    def _call_back(self, name: str, callback: Callable[..., Any] | None, *args: Any) -> Any:
        values = dict(args[-1]) if name == _ON_STEP_END else {"latents": args[-1]}
        self._in_callback = True
        try:
            with self._pause():
                changes = callback(*args) if callback else {}
        finally:
            self._in_callback = False
        if name == _ON_STEP_END and isinstance(changes, Mapping):
            values.update(changes)
        if self._split.check:
            self._split.agree_on_inputs(f"the results of {name}", values | self._surroundings())
        self.spread_interrupt()
        return changes

    def _surroundings(self) -> dict[str, Any]:
        """What else a callback can change that the steps to come depend on."""
        return {
            "pipeline": self._settings(),
            "generator": self._generator,
            "the global generators": number_of(random_state(self._device)),
        }

    def _settings(self) -> dict[str, Any]:
        """Such as `_guidance_scale`: private numbers that the class shows through a property."""
        return {
            name: value
            for name, value in vars(self._pipeline).items()
            if isinstance(value, int | float)
            and name != INTERRUPT
            and isinstance(getattr(type(self._pipeline), name[1:], None), property)
        }
