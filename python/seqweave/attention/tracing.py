"""Names the schedule's steps for torch.profiler and Nsight Systems."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

# record_function is itself a dispatched operator, and costs several times as much.
from torch._C._profiler import _RecordFunctionFast


def traced(action: str, subject: str) -> AbstractContextManager[object]:
    name = f"seqweave::{action} {subject}"
    return _with_nvtx(name) if torch.cuda.is_initialized() else _RecordFunctionFast(name)


@contextmanager
def _with_nvtx(name: str) -> Iterator[None]:
    with _RecordFunctionFast(name), torch.cuda.nvtx.range(name):
        yield
