"""A stand-in for the CUDA driver and NCCL, under which a CUDA build of torch runs with no GPU.

The host code of torch, ProcessGroupNCCL and Triton is real. Kernels are noted and never run, so
values and times mean nothing.
"""

from stand_in_gpu.calls import Trace, assert_paired, record
from stand_in_gpu.library import is_loaded, reading_as
from stand_in_gpu.lone import lone_rank
from stand_in_gpu.patches import install, trusting_rehearsals

__all__ = [
    "Trace",
    "assert_paired",
    "install",
    "is_loaded",
    "lone_rank",
    "reading_as",
    "record",
    "trusting_rehearsals",
]
