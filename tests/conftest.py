import contextlib
import functools

import hypothesis
import pytest
import torch

import stand_in_gpu
from pools import Pool

stand_in_gpu.install()

# No verdict may follow the clock or an earlier run. Shrinking one failure is slow enough on ranks.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
    report_multiple_bugs=False,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate, hypothesis.Phase.shrink],
)
hypothesis.settings.load_profile("seeded")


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
