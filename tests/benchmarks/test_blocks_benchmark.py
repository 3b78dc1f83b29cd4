"""The benchmark of a block's host time, at its smallest."""

import math

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("matplotlib")

from benchmarks import blocks
from benchmarks.blocks import COMPILED, EAGER, OURS, PEER, STOCK


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("subject", blocks.SUBJECTS)
def test_every_contender_runs(monkeypatch, subject, training):
    monkeypatch.setattr(blocks, "DEPTHS", (1, 2))
    with blocks.among_echoes():
        times = blocks.measure(subject, training, [EAGER], repeats=1)
    assert list(times) == [(EAGER, contender) for contender in blocks.CONTENDERS]
    assert all(map(math.isfinite, times.values()))


def test_each_mode_is_judged_against_its_own_rival():
    times = {(EAGER, STOCK): 100, (EAGER, PEER): 200, (EAGER, OURS): 150, (COMPILED, OURS): 120}
    assert [(x.value, x.met) for x in blocks.targets("Wan", times)] == [(0.75, True), (1.2, False)]
    eager, compiled = blocks.rows("Wan", times)
    assert eager.split()[2:] == ["100", "1.00x", "200", "2.00x", "150", "1.50x"]
    assert compiled.split()[2:] == ["120", "1.20x"]
