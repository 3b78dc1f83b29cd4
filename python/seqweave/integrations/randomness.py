"""Dropout on shards: a mask for each rank, while the caller's generators stay in step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Fork:
    """Until `join`, the global generators give `rank` a stream of its own, if `model` trains.

    Uneven shards draw unequal amounts, so the caller's stream pays only for the seed, and not even
    for that if nothing was drawn. Checkpointing saves the fork's state, and so reruns with it.
    """

    @torch._disable_dynamo
    def __init__(self, model: nn.Module, rank: int) -> None:
        self._generators = _generators(model) if any(m.training for m in model.modules()) else []
        self._callers = self._states()
        if self._generators:
            seed = _draw_seed() + rank
            for generator in self._generators:
                generator.manual_seed(seed)
        self._unused = self._states()

    @torch._disable_dynamo
    def join(self, succeeded: bool) -> None:
        # Ranks may fail at different points, so a failure counts as no draw on all of them.
        drew = succeeded and not all(map(torch.equal, self._states(), self._unused))
        for generator, state in zip(self._generators, self._callers, strict=True):
            generator.set_state(state)
        if drew:
            _draw_seed()

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]


@contextmanager
def forked(model: nn.Module, rank: int) -> Iterator[None]:
    """A Fork for the length of a block."""
    fork, succeeded = Fork(model, rank), False
    try:
        yield
        succeeded = True
    finally:
        fork.join(succeeded)


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _generators(model: nn.Module) -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    if torch.cuda.is_current_stream_capturing():  # A graph cannot hold a change of seed.
        return []
    devices = {
        torch.cuda.current_device(),
        *(p.device.index for p in model.parameters() if p.is_cuda),
    }
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)]
