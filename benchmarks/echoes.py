"""One process as a rank of a large group, whose peers say whatever it says."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

import torch.distributed as dist
from torch import Tensor

RANKS = 8


class _Echo:
    """In place of the gloo group on which ranks agree. A hop's receive comes before its send."""

    def recv(self, tensors: list[Tensor], *_: int) -> "_Echo":
        (self._received,) = tensors
        return self

    def send(self, tensors: list[Tensor], *_: int) -> "_Echo":
        self._received.copy_(*tensors)
        return self

    def wait(self, _: object) -> None:
        pass


def echoing_headers() -> AbstractContextManager[object]:
    return mock.patch("seqweave.ranks.meeting.connect_gloo", lambda *_: (_Echo(), ()))


@contextmanager
def among_echoes() -> Iterator[dist.ProcessGroup]:
    """On torch's fake backend, with the default checks."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=1, world_size=RANKS)
    try:
        with echoing_headers(), mock.patch.object(dist, "broadcast_object_list"):  # diffusers' seed
            yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
