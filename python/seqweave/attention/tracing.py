"""Names the schedule's steps for torch.profiler and Nsight Systems."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

# record_function is itself a dispatched operator, and costs several times as much.
from torch._C._profiler import _RecordFunctionFast

Mark = Callable[[str], AbstractContextManager[object]]
_mark: Mark | None = None


def traced(action: str, subject: str) -> AbstractContextManager[object]:
    name = f"seqweave::{action} {subject}"
    mark = _mark or (torch.cuda.nvtx.range if torch.cuda.is_initialized() else None)
    return _RecordFunctionFast(name) if mark is None else _also_marked(name, mark)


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
    with _RecordFunctionFast(name), mark(name):
        yield
