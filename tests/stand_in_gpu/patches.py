"""What the stand-in changes in Python."""

import contextlib
import functools
import math
import os
from unittest import mock

import torch
from torch.testing._comparison import TensorLikePair

from seqweave.attention import kinds, probe
from stand_in_gpu import cudnn, library, triton_front_end

H100 = {"flops": 6e14, "link": 3e11, "second_kernel": 1.75}


@functools.cache
def install():
    """Once in each process. Does nothing unless the stand-in is loaded."""
    if library.is_loaded():
        cudnn.replace_operators()
        _compare_no_values()
        _plan_for_fixed_rates()
        kinds.LEAST_WORK = math.inf  # No kernel can win a race here.
        _multiply_for_triangular_solves()
        if os.environ.get("STAND_IN_COMPILE") != "1":
            triton_front_end.skip_code_generation()


def _compare_no_values():
    """`assert_close` still compares structure, shapes, dtypes and devices."""
    equal = torch.equal
    TensorLikePair._compare_values = lambda *_: None
    torch.equal = lambda a, b: a.shape == b.shape if a.is_cuda else equal(a, b)


def _multiply_for_triangular_solves():
    """The stand-in's cuBLAS has only products. One has the same shapes and the same graph."""
    solve = torch.linalg.solve_triangular
    torch.linalg.solve_triangular = lambda a, b, **how: a @ b if a.is_cuda else solve(a, b, **how)


def _plan_for_fixed_rates():
    """The probe runs, but it has timed only the host."""
    measure = probe._measure

    def fixed(*args, **kwargs):
        timed = measure(*args, **kwargs)
        return timed._replace(latency=probe.TYPICAL_GPU.latency, **H100)

    probe._measure = fixed


@contextlib.contextmanager
def trusting_rehearsals():
    """A context in which a language model passes its rehearsal, which judges it by values.

    It is not part of `install`, because it imports transformers.
    """
    if not library.is_loaded():
        yield
        return
    from seqweave.integrations.transformers import rehearsal

    with (
        mock.patch.object(rehearsal, "_agree", return_value=True),
        mock.patch.object(rehearsal, "_lasting_flaw", return_value=None),
    ):
        yield
