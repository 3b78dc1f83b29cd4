"""The collectives' benchmark, at its smallest."""

from unittest import mock

import pytest
import torch

pytest.importorskip("matplotlib")

from benchmarks import collectives as benchmark


def test_the_benchmark_runs(ranks):
    rows = ranks(2).run(measured)[0]
    assert len(rows) == len(list(benchmark.targets(rows))) == 14
    assert all(row.host > 0 and row.name in benchmark.table(rows) for row in rows)


def measured(group):
    """It also asserts that each plain form gives the same result as ours."""
    with mock.patch.object(benchmark, "_repeat", lambda step, calls: step()):
        return benchmark.measure(group, torch.device("cpu"), [4], 1, 0.0)
