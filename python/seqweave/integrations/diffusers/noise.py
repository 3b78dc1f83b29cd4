"""The global generators, from which a pipeline's ranks must all draw the same noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seqweave.collectives import broadcast
from seqweave.host_generators import borrowing, host_states
from seqweave.integrations.common import Split
from seqweave.ranks.agreement import share


@contextmanager
def first_ranks_noise(split: Split, device: torch.device) -> Iterator[None]:
    """Lend every rank the first one's global generators.

    They give the noise if no generator is passed, and many pipelines pass none to the scheduler.
    """
    own = random_state(device)
    first = share(split.group, own if split.rank == 0 else None)[0]
    host, succeeded = host_states(), False
    try:
        _set_random_state(first, device)
        with borrowing(host, broadcast(host, split.group)):
            yield
        succeeded = True
    finally:
        # Ranks that were in step stay so, wherever each has failed. The others get their own back.
        if own != first or not succeeded:
            _set_random_state(own, device)


def random_state(device: torch.device) -> list[str]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy().tobytes().hex() for state in states]


def _set_random_state(texts: list[str], device: torch.device) -> None:
    host, *others = (torch.frombuffer(bytearray.fromhex(x), dtype=torch.uint8) for x in texts)
    torch.set_rng_state(host)
    for state in others:
        torch.get_device_module(device).set_rng_state(state, device)
