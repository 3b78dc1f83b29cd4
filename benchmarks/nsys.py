"""Records a case with Nsight Systems, and tells where its time went, from the NVTX ranges."""

import csv
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import link
from benchmarks.cases import OURS, PASSES, Case
from benchmarks.measure import best_compute, shape_link
from benchmarks.timing import Step, fresh_group, synchronize
from benchmarks.workload import Workload, exchange_step
from seqweave.attention.tracing import marked_by

_ACTIVE = "SEQWEAVE_BENCHMARK_NSYS"
_CALL, _EXCHANGE = "call", "exchange"
_WORK = "attend", "pack", "unpack", "statistics", "transform"
_MISSING = """\
nsys is not on PATH. It comes with the CUDA toolkit and with Nsight Systems, and needs no GPU.
conda-forge has one too:
    micromamba create -p ./nsight -c conda-forge nsight-compute=2025.3.1.4
    export PATH="$(echo "$PWD"/nsight/nsight-compute-*/host/target-linux-x64):$PATH\""""


def require() -> None:
    if not shutil.which("nsys"):
        sys.exit(_MISSING)


def is_recording() -> bool:
    return _ACTIVE in os.environ


def rerun_and_report(stem: Path, on_gpus: bool) -> None:
    """Run this same command under nsys, and print the table of what it recorded."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    path = f"{stem}-rank{os.environ.get('RANK', 's')}.nsys-rep"
    trace = "--trace=cuda,nvtx" if on_gpus else "--trace=nvtx"
    options = [trace, "--sample=none", "--cpuctxsw=none", "--force-overwrite=true", "-o", path]
    command = ["nsys", "profile", *options, sys.executable, *sys.orig_argv[1:]]
    if code := subprocess.run(command, env=os.environ | {_ACTIVE: "1"}).returncode:
        sys.exit(code)
    if os.environ.get("RANK", "0") == "0":
        # On a GPU a range's time is that of the kernels that it launched.
        report = "nvtx_gpu_proj_sum" if on_gpus else "nvtx_pushpop_sum"
        stats = ["nsys", "stats", "-q", "--force-export=true", "-f", "csv", "-r", report, path]
        print(table(subprocess.run(stats, capture_output=True, text=True, check=True).stdout))


def record(group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int) -> None:
    """Marks each pass's calls and their steps, and a plain exchange of as many bytes."""
    import nvtx  # which, unlike torch's, works in a build without CUDA

    def timed(name: str, step: Step, mark: partial[nvtx.annotate]) -> None:
        dist.barrier(group)
        with marked_by(mark), mark(name):
            step()
            synchronize(device)

    for direction in case.passes:
        work = Workload(case, direction, group.rank(), group.size(), device)
        rate = shape_link(work, *best_compute(work, group), group)
        with fresh_group() as fresh:
            call = work.step(work.own_contenders(fresh)[OURS])
            exchange = exchange_step(work.explain(fresh).mean_bytes * group.size(), group, device)
            call(), exchange()
            for _ in range(repeats):
                timed(_CALL, call, partial(nvtx.annotate, domain=direction))
                timed(_EXCHANGE, exchange, partial(nvtx.annotate, domain=direction))
        if rate:
            link.set_rate(None, group)


def table(stats: str) -> str:
    """From the CSV of `nsys stats`, in which a range is named "domain:name"."""
    times: dict[str, Counter[str]] = {direction: Counter() for direction in PASSES}
    calls: Counter[str] = Counter()
    for row in csv.DictReader(stats.strip().splitlines()):
        direction, _, name = row["Range"].partition(":")
        if direction in times:
            nanoseconds = row.get("Total Proj Time (ns)") or row["Total Time (ns)"]
            times[direction][name.removeprefix("seqweave::").split()[0]] += float(nanoseconds) / 1e6
            if name == _CALL:
                calls[direction] += int(row.get("Range Instances") or row["Instances"])
    if not calls:
        sys.exit("nsys recorded none of the benchmark's ranges")
    ms = {d: Counter({n: x / calls[d] for n, x in times[d].items()}) for d in times if calls[d]}
    steps = [name for name in (*_WORK, "start", "wait") if any(of[name] for of in ms.values())]
    rows = {name: [f"{of[name]:.1f}" for of in ms.values()] for name in steps}
    rows["the whole call"] = [f"{of[_CALL]:.1f}" for of in ms.values()]
    rows["its exchange alone"] = [f"{of[_EXCHANGE]:.1f}" for of in ms.values()]
    rows["share of that hidden"] = [f"{_hidden(of):.0%}" for of in ms.values()]
    lines = {"ms a call and rank": list(ms), **rows}.items()
    return "\n".join(f"{name:22}" + "".join(f"{x:>10}" for x in cells) for name, cells in lines)


def _hidden(ms: Counter[str]) -> float:
    """All of a call that is not work counts against the exchange, the headers included."""
    exposed = ms[_CALL] - sum(ms[name] for name in _WORK)
    return min(1, max(0, 1 - exposed / ms[_EXCHANGE]))
