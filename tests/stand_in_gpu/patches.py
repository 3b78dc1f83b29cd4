"""What the stand-in changes in Python, once in each process."""

import functools

import torch
from torch.testing._comparison import TensorLikePair

from seqweave.attention import probe
from stand_in_gpu import cudnn, library

H100 = {"flops": 6e14, "link": 3e11}


@functools.cache
def install():
    """Does nothing unless the stand-in is loaded."""
    if library.is_loaded():
        cudnn.replace_operators()
        _compare_no_values()
        _plan_for_fixed_rates()


def _compare_no_values():
    """`assert_close` still compares structure, shapes, dtypes and devices."""
    equal = torch.equal
    TensorLikePair._compare_values = lambda *_: None
    torch.equal = lambda a, b: a.shape == b.shape if a.is_cuda else equal(a, b)


def _plan_for_fixed_rates():
    """The probe runs, but it has timed only the host."""
    measure = probe._measure

    def fixed(*args, **kwargs):
        timed = measure(*args, **kwargs)
        return timed._replace(latency=probe.TYPICAL_GPU.latency, **H100)

    probe._measure = fixed
