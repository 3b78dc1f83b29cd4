"""A pipeline whose ranks all make the same video."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.patching import Arguments
from seqweave.integrations.installed import split_of
from seqweave.ranks.agreement import share
from seqweave.ranks.failures import guard


def synchronize_calls(pipeline: Any, split: Split) -> None:
    # Python looks __call__ up on the class, and other pipelines of that class must stay stock.
    stock: type = type(pipeline)
    split.on_undo(functools.partial(setattr, pipeline, "__class__", stock))
    pipeline.__class__ = _synchronized(stock)


@functools.cache
def _synchronized(stock: type) -> type:
    arguments = Arguments(stock.__call__)

    @functools.wraps(stock.__call__)
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        split = split_of(pipeline)
        if split is None:  # a new pipeline, made from a parallelized one's class
            return stock.__call__(pipeline, *args, **kwargs)
        named = arguments.named(args, kwargs)
        # One rank may well be alone in showing progress.
        inputs = {name: x for name, x in named.items() if not name.startswith("callback")}
        with guard(split.group, stock.__name__, split.check, spans_backward=True):
            if split.check:
                split.agree_on_inputs(stock.__name__, inputs)
            with _first_ranks_noise(split, pipeline._execution_device):
                return stock.__call__(pipeline, *args, **kwargs)

    return type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__})


@contextmanager
def _first_ranks_noise(split: Split, device: torch.device) -> Iterator[None]:
    """Lend every rank the first one's global generators.

    They give the noise if no generator is passed, and many pipelines pass none to the scheduler.
    """
    own = _random_state(device)
    first = share(split.group, own if split.rank == 0 else None)[0]
    succeeded = False
    try:
        _set_random_state(first, device)
        yield
        succeeded = True
    finally:
        # Ranks that were in step stay so, wherever each has failed. The others get their own back.
        if own != first or not succeeded:
            _set_random_state(own, device)


def _random_state(device: torch.device) -> list[str]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy().tobytes().hex() for state in states]


def _set_random_state(texts: list[str], device: torch.device) -> None:
    host, *others = (torch.frombuffer(bytearray.fromhex(x), dtype=torch.uint8) for x in texts)
    torch.set_rng_state(host)
    for state in others:
        torch.get_device_module(device).set_rng_state(state, device)
