"""One process as any rank of a large NCCL group."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

from benchmarks.echoes import echoing_headers
from stand_in_gpu.patches import install

_NCCL_ID_BYTES = 128


class _Store(dist.Store):
    """Never waits for the ranks that do not exist."""

    def set(self, key, value):
        pass

    def get(self, key):
        return bytes(_NCCL_ID_BYTES)

    def add(self, key, amount):
        return amount

    def check(self, keys):
        return False

    def wait(self, keys, timeout=None):
        pass

    def clone(self):
        return self


@contextlib.contextmanager
def lone_rank(rank=3, size=8, gpu=0):
    """Gives a real ProcessGroupNCCL. For uneven shards, pass `sizes` and `check=False`."""
    install()
    # These would have a thread of torch's poll the store.
    quiet = {"TORCH_NCCL_ENABLE_MONITORING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    with mock.patch.dict(os.environ, quiet, LOCAL_RANK=str(gpu)), echoing_headers():
        store = _Store()
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()
