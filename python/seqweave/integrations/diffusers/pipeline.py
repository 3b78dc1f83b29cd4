"""A pipeline whose ranks all make the same video."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from torch import nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.callbacks import Steps, is_callback_option
from seqweave.integrations.diffusers.guidance import Guidance
from seqweave.integrations.diffusers.noise import first_ranks_noise
from seqweave.integrations.diffusers.parts import (
    Choose,
    Parts,
    describe_components,
    is_denoiser,
    parts_of,
)
from seqweave.integrations.diffusers.private import execution_device
from seqweave.integrations.guidance_mesh import GuidanceMesh
from seqweave.integrations.installed import unwrap
from seqweave.integrations.patching import Arguments
from seqweave.ranks.failures import guard

_DRIVER = "_seqweave_driver"


def split_pipeline(pipeline: Any, split: Split, mesh: GuidanceMesh | None, choose: Choose) -> None:
    stock: type = type(pipeline)
    if not any(map(is_denoiser, getattr(pipeline, "components", ()))):
        raise ValueError(f"{stock.__name__} has no transformer to split")
    driver = _Driver(split, mesh if mesh and mesh.across.size() > 1 else None, choose)
    driver.parts.refresh(pipeline, replace=True)
    split.set_attribute(pipeline, _DRIVER, driver)
    # Python looks __call__ up on the class, and other pipelines of that class must stay stock.
    split.on_undo(functools.partial(setattr, pipeline, "__class__", stock))
    pipeline.__class__ = _driven(stock)


class _Driver:
    def __init__(self, split: Split, mesh: GuidanceMesh | None, choose: Choose) -> None:
        self.split, self.lanes = split, mesh.across.size() if mesh else 1
        self.parts = Parts(split, mesh.lane if mesh else None, choose)
        self.guidance = Guidance(split, mesh) if mesh else None
        self.steps: Steps | None = None  # during a call

    def run(self, pipeline: Any, named: dict[str, Any], call: Callable[..., Any]) -> Any:
        split, name, guidance = self.split, type(pipeline).__name__, self.guidance
        with ExitStack() as stack:
            stack.enter_context(guard(split.group, name, split.check, spans_backward=True))
            self.parts.refresh(pipeline)
            # One rank may well be alone in showing progress.
            inputs = {key: x for key, x in named.items() if not is_callback_option(key)}
            if split.check:
                self._agree(pipeline, name, inputs)
            for key, part in parts_of(pipeline).items():  # One left whole has no check of its own.
                stack.enter_context(split.same_weights(f"{name}'s {key}", unwrap(part)))
            stack.enter_context(first_ranks_noise(split, execution_device(pipeline)))
            pause = guidance.paused if guidance else nullcontext
            self.steps = Steps(pipeline, split, pause, inputs.get("generator"))
            stack.callback(setattr, self, "steps", None)
            named = self.steps.with_callbacks(named)
            if guidance:
                stack.enter_context(guidance.side_by_side(pipeline))
            return call(named)

    def _agree(self, pipeline: Any, name: str, inputs: dict[str, Any]) -> None:
        setup = {"guidance lanes": self.lanes, "components": describe_components(pipeline)}
        self.split.agree_on_inputs(name, setup | inputs)


@functools.cache
def _driven(stock: Any) -> type:
    """An instance has no driver if it is a new pipeline, made from a parallelized one's class."""
    arguments = Arguments(stock.__call__)

    @functools.wraps(stock.__call__)
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        def run_stock(named: dict[str, Any]) -> Any:
            positional, keywords = arguments.passed(named, len(args))
            return stock.__call__(pipeline, *positional, **keywords)

        if driver := vars(pipeline).get(_DRIVER):
            return driver.run(pipeline, arguments.named(args, kwargs), run_stock)
        return stock.__call__(pipeline, *args, **kwargs)

    def set_attribute(pipeline: Any, name: str, value: Any) -> None:
        is_swap = any(isinstance(x, nn.Module) for x in (value, vars(pipeline).get(name)))
        stock.__setattr__(pipeline, name, value)
        if is_swap and (driver := vars(pipeline).get(_DRIVER)):
            with suppress(ValueError):  # The next call raises it, where all ranks hear of it.
                driver.parts.refresh(pipeline)

    def interrupt(pipeline: Any) -> Any:
        driver = vars(pipeline).get(_DRIVER)
        if driver and driver.steps:
            driver.steps.spread_interrupt()
        return stock.interrupt.fget(pipeline)

    members = {"__call__": call, "__setattr__": set_attribute, "__module__": stock.__module__}
    if isinstance(getattr(stock, "interrupt", None), property):
        members["interrupt"] = stock.interrupt.getter(interrupt)
    return type(stock.__name__, (stock,), members)
