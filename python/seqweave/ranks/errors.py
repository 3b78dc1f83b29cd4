"""What a rank raises when the trouble began elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_CPU_OUT_OF_MEMORY = "DefaultCPUAllocator: can't allocate memory"


class PeerError(RuntimeError):
    """Another rank of the group failed. The message quotes its exception."""


class PeerOutOfMemoryError(PeerError, torch.OutOfMemoryError):
    """So that code which retries with a smaller batch does so on every rank."""


class PeerValueError(PeerError, ValueError):
    """So that a refusal is a ValueError on every rank, even one that had not yet got to it."""


class GroupLostError(RuntimeError):
    """A failure left the group's ranks out of step for good."""


class Failure(NamedTuple):
    """One rank's exception, as its peers hear of it."""

    text: str
    out_of_memory: bool = False
    refusal: bool = False
    fatal: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = type(error).__name__ + (f": {error}" if str(error) else "")
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        return cls(text, is_memory or _CPU_OUT_OF_MEMORY in text, isinstance(error, ValueError))


def quoted(failures: Sequence[Failure | None]) -> str:
    return "; ".join(f"rank {r} failed with {f.text}" for r, f in enumerate(failures) if f)


def peer_error(failures: Sequence[Failure | None]) -> PeerError:
    if all(failure.out_of_memory for failure in failures if failure):
        return PeerOutOfMemoryError(quoted(failures))
    only_refusals = all(failure.refusal for failure in failures if failure)
    return (PeerValueError if only_refusals else PeerError)(quoted(failures))


def group_lost(reason: str) -> GroupLostError:
    return GroupLostError(f"this process group is lost; make a new one. The cause: {reason}")
