"""Names the schedule's steps for torch.profiler and Nsight Systems."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# record_function is itself a dispatched operator, and costs several times as much.
from torch._C._profiler import _RecordFunctionFast


@contextmanager
def traced(action: str, subject: str) -> Iterator[None]:
    name = f"seqweave::{action} {subject}"
    with _RecordFunctionFast(name):
        if torch.cuda.is_initialized():
            with torch.cuda.nvtx.range(name):
                yield
        else:
            yield
