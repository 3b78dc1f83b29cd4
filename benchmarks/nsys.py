"""Running a benchmark under Nsight Systems, which then records only the timed steps."""

import os
import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

_ACTIVE = "SEQWEAVE_BENCHMARK_NSYS"


def rerun_under_nsys(stem: Path) -> None:
    """Replace this process by the same command under nsys, unless that has been done."""
    if _ACTIVE in os.environ:
        return
    if not shutil.which("nsys"):
        sys.exit("--nsys needs NVIDIA Nsight Systems, and nsys is not on PATH")
    if not torch.cuda.is_available():
        sys.exit("--nsys needs a CUDA GPU; --timeline draws the same ranges without one")
    os.environ[_ACTIVE] = "1"
    stem.parent.mkdir(parents=True, exist_ok=True)
    options = [
        "--trace=cuda,nvtx",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=repeat",
        "--force-overwrite=true",
        f"--output={stem}-rank{os.environ.get('RANK', 's')}",
    ]
    os.execvp("nsys", ["nsys", "profile", *options, sys.executable, *sys.orig_argv[1:]])


def captured() -> AbstractContextManager[object]:
    """The region that nsys records."""
    return torch.cuda.profiler.profile() if _ACTIVE in os.environ else nullcontext()
