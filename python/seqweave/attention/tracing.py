"""Names the schedule's steps for torch.profiler and Nsight Systems."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from seqweave.torch_private import RecordFunctionFast

# record_function is itself a dispatched operator, and costs several times as much.

Mark = Callable[[str], AbstractContextManager[object]]
# NVTX reports only to a tool that has named itself here before the process began.
_IS_RECORDED = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None
_mark: Mark | None = torch.cuda.nvtx.range if _IS_RECORDED else None


def traced(action: str, subject: str) -> AbstractContextManager[object]:
    name = f"seqweave::{action} {subject}"
    return RecordFunctionFast(name) if _mark is None else _also_marked(name, _mark)


@contextmanager
def marked_by(mark: Mark) -> Iterator[None]:
    """Make the NVTX ranges with `mark`. torch can make them only where it has CUDA."""
    global _mark
    earlier, _mark = _mark, mark
    try:
        yield
    finally:
        _mark = earlier


@contextmanager
def _also_marked(name: str, mark: Mark) -> Iterator[None]:
    with RecordFunctionFast(name), mark(name):
        yield
