import contextlib
import functools

import pytest
import torch

import stand_in_gpu
from pools import Pool

stand_in_gpu.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("stand_in") and not stand_in_gpu.is_loaded():
        pytest.skip("needs the stand-in driver: run `make test-stand-in`")


@contextlib.contextmanager
def _pool_maker(**defaults):
    with contextlib.ExitStack() as stack:

        def make(size, **options):
            return stack.enter_context(contextlib.closing(Pool(size, **defaults, **options)))

        yield make


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, *args, backend=...)` gives each gloo rank's result."""
    with _pool_maker() as make:
        yield functools.cache(make)


@pytest.fixture(scope="session")
def cuda_ranks():
    """As `ranks`, on NCCL. Each rank's GPU is its current device; too few GPUs are shared."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with _pool_maker(device="cuda") as make:
        yield functools.cache(make)


@pytest.fixture
def throwaway_ranks():
    """`throwaway_ranks(n, group_timeout=5)`: ranks of this test's own, which it may break.

    With `run(..., keep_failures=True)`, a rank that dies has a RankError as its result.
    """
    with _pool_maker() as make:
        yield make
