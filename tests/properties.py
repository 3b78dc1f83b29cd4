"""Runs a check on Hypothesis's examples, which shrink to a small one if it fails."""

from functools import cache

import hypothesis
from hypothesis import strategies as st

# Past its tenth example Hypothesis mostly varies earlier ones. A test that can afford only dozens
# reaches far more combinations with several short searches than with a long one.
_FRESH_IN_A_SEARCH = 9


def for_all(strategy, count, check, seed=0):
    """Gives the results of `check` on `count` examples, and shrinks one that fails.

    Each search starts with the simplest example, which is not worth a costly check each time.
    """
    results, is_first = [], True

    def run(example):
        nonlocal is_first
        if is_first:
            is_first = False
        else:
            results.append(check(example))

    for done in range(0, count, _FRESH_IN_A_SEARCH):
        is_first = True
        limit = hypothesis.settings(max_examples=1 + min(_FRESH_IN_A_SEARCH, count - done))
        hypothesis.seed(f"{seed} {done}")(limit(hypothesis.given(strategy)(run)))()
    assert results, "the strategy has only one example"
    return results


def one_of(*values):
    """A value that is repeated comes more often. Shrinks to the first."""
    return st.sampled_from(values)


@cache
def chance(percent):
    """True about that often. Shrinks to False."""
    return st.sampled_from([False] * (20 - percent // 5) + [True] * (percent // 5))


@cache
def sorted_points(length, least, most=None):
    """That many of 0 to `length`, which may repeat."""
    return st.lists(st.integers(0, length), min_size=least, max_size=most or least).map(sorted)
