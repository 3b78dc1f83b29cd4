"""A random stream for each rank, while the caller's generators stay in step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from seqweave.compiling import between_graphs
from seqweave.group import Group, resolve_parallel


def rank_randomness(group: Group) -> AbstractContextManager[None]:
    """A context in which each rank of `group` draws its own random numbers, for work on shards.

    On leaving it, torch's global generators are one draw further than before, however much this
    rank drew. So ranks that were seeded alike stay in step. It exchanges nothing.
    """
    resolved = resolve_parallel(group)
    # An empty shard draws nothing, and must advance as its peers do.
    return nullcontext() if resolved is None else rank_stream(resolved.rank(), always_advance=True)


@contextmanager
def rank_stream(rank: int, *, always_advance: bool = False) -> Iterator[None]:
    """`seeded_stream`, with a seed that follows from the caller's state and from `rank`."""
    with seeded_stream(next_seed() + rank, always_advance=always_advance):
        yield


@contextmanager
def seeded_stream(seed: int, *, always_advance: bool = False) -> Iterator[None]:
    """Seed the global CPU and CUDA generators for the length of a block.

    The caller's then come back, advanced by one draw if the block drew or `always_advance`. Ranks
    may fail at different points, so an exception counts as no draw.
    """
    generators = _generators(will_draw=always_advance)
    callers, advance = _states(generators), False
    try:
        unused = _seed(generators, seed)
        yield
        advance = always_advance or _have_drawn(generators, unused)
    finally:
        _restore(generators, callers, advance)


class Detour:
    """`seeded_stream`, from inside which a block can go back to the stream that it left."""

    def __init__(self) -> None:
        self._generators = _generators(will_draw=False)
        self._left: list[Tensor] = []

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        self._left, has_drawn = _states(self._generators), False
        try:
            unused = _seed(self._generators, seed)
            yield
            has_drawn = _have_drawn(self._generators, unused)
        finally:
            _restore(self._generators, self._left, has_drawn)

    @contextmanager
    def back(self) -> Iterator[None]:
        own = _states(self._generators)
        try:
            _restore(self._generators, self._left, False)
            yield
        finally:
            self._left = _states(self._generators)
            _restore(self._generators, own, False)


@between_graphs
def next_seed() -> int:
    """What the global CPU generator would draw next. It stays as it is."""
    return _draw(torch.Generator().set_state(torch.get_rng_state()))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@between_graphs
def _generators(will_draw: bool) -> list[torch.Generator]:
    if not is_capturing():
        return [torch.default_generator, *torch.cuda.default_generators]
    if will_draw:
        raise RuntimeError("dropout cannot be captured: a CUDA graph cannot hold a rank's own seed")
    return []


@between_graphs
def _states(generators: list[torch.Generator]) -> list[Tensor]:
    return [generator.get_state() for generator in generators]


@between_graphs
def _seed(generators: list[torch.Generator], seed: int) -> list[Tensor]:
    return [generator.manual_seed(seed).get_state() for generator in generators]


@between_graphs
def _have_drawn(generators: list[torch.Generator], states: list[Tensor]) -> bool:
    return not all(map(torch.equal, _states(generators), states))


@between_graphs
def _restore(generators: list[torch.Generator], states: list[Tensor], advance: bool) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    if advance:
        _draw(torch.default_generator)


def _draw(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
