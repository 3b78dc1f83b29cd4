"""The kernels' bandwidth, and what chunks cost on one card.

python -m benchmarks.kernels
"""

import argparse
import json
import platform
import shlex
import statistics
import sys
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch._functorch.config

import seqweave as sw
from benchmarks.kernel_contenders import (
    DTYPE,
    LLAMA,
    MOCHI,
    SHORT,
    WAN,
    WAN_SMALL,
    WIDTH,
    Model,
    Step,
    operations,
)
from seqweave.check.ulysses import sdpa
from seqweave_ops.backend import use_triton

CONTENDERS = ("seqweave", "copy", "eager", "compiled")
LONG_SHAPES = [(model, ranks) for model in (WAN, WAN_SMALL, MOCHI, LLAMA) for ranks in (2, 4, 8)]
SHAPES = {"cuda": [*LONG_SHAPES, (SHORT, 2)], "cpu": [(WAN_SMALL, 2), (WAN_SMALL, 8), (SHORT, 2)]}
COMPILED_RANKS = 8  # compiling for every shape takes several minutes more
CHUNKED_SHAPES = {
    "cuda": [(WAN, 8), (WAN_SMALL, 2), (MOCHI, 4), (LLAMA, 4), (SHORT, 2)],
    "cpu": [(SHORT, 4)],
}
DEPTHS = 1, 2, 3, 5


class Target(NamedTuple):
    operation: str
    contender: str
    at_least: float  # seqweave's speed over the contender's, at every long shape


TARGETS = {
    "cuda": [
        Target("pack qkv", "copy", 0.9),
        Target("unpack out", "copy", 0.9),
        Target("fused pack", "copy", 0.85),
        Target("fused path", "eager", 4),
        Target("fused path", "compiled", 1),
    ],
    "cpu": [Target("fused path q", "eager", 5)],
}


class Row(NamedTuple):
    model: str
    ranks: int
    operation: str
    bytes_moved: int  # read plus written
    gb_per_s: dict[str, float]
    host_us: dict[str, float]  # to queue one call; only on a GPU

    def over(self, contender: str) -> float:
        return self.gb_per_s["seqweave"] / self.gb_per_s[contender]


def seconds(step: Step, device: torch.device, budget_ms: int = 40) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench  # times with events, and clears the L2 cache

        return do_bench(step, warmup=5, rep=budget_ms, return_mode="median") / 1e3
    step()
    return statistics.median(timeit.repeat(step, number=1, repeat=7))


def host_seconds(step: Step, device: torch.device) -> float:
    """Too few calls are queued for the host ever to wait for the GPU."""
    drain = torch.cuda.synchronize if device.type == "cuda" else "pass"
    step()
    return statistics.median(timeit.repeat(step, drain, number=5, repeat=5)) / 5


def measure(model: Model, ranks: int, device: torch.device, compiles: bool) -> Iterator[Row]:
    torch.compiler.reset()  # or the shapes would use up its allowance of recompilations
    compiler = partial(torch.compile, dynamic=False, fullgraph=True) if compiles else None
    for name, moved, steps in operations(model, ranks, device, compiler):
        source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=device)
        steps["copy"] = partial(torch.empty_like(source).copy_, source)
        rates = {n: moved / seconds(step, device) / 1e9 for n, step in steps.items()}
        host = {n: host_seconds(s, device) * 1e6 for n, s in steps.items() if source.is_cuda}
        yield Row(model.name, ranks, name, moved, rates, host)


def chunk_ms(model: Model, ranks: int, device: torch.device) -> dict[str, float]:
    """A rank's heads over the whole sequence, with their packs and unpacks but no link."""
    counts = model.heads, model.kv_heads, model.kv_heads
    qkv = [
        torch.randn(1, model.tokens, n // ranks, WIDTH, dtype=DTYPE, device=device) for n in counts
    ]
    steps = {"SDPA": partial(sdpa, *qkv)}
    steps |= {f"chunks={n}": partial(sw.attention, *qkv, None, chunks=n) for n in DEPTHS}
    return {name: seconds(step, device, 200) * 1e3 for name, step in steps.items()}


def verdict(target: Target, rows: list[Row]) -> str:
    rows = [row for row in rows if row.operation == target.operation and row.model != SHORT.name]
    rows = [row for row in rows if target.contender in row.gb_per_s]
    rows.sort(key=lambda row: row.over(target.contender))
    values = [row.over(target.contender) for row in rows]
    met = sum(value >= target.at_least for value in values)
    return (
        f"{'met' if met == len(rows) else 'MISSED':7}at least {target.at_least:<5g}"
        f"{target.operation} over {target.contender}: {values[0]:.2f} to {values[-1]:.2f}, met at "
        f"{met} of {len(rows)} shapes, lowest at {rows[0].model} on {rows[0].ranks} ranks"
    )


def cells(values: dict[str, float], digits: int) -> str:
    return "".join(f"{values[n]:9.{digits}f}" if n in values else f"{'-':>9}" for n in CONTENDERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    folder = Path(__file__).parent / "results"
    parser.add_argument("--output", type=Path, default=folder, help="folder for table and JSON")
    parser.add_argument(
        "--compile-all",
        action="store_true",
        help=f"time torch.compile at every shape, not only at {COMPILED_RANKS} ranks",
    )
    arguments = parser.parse_args()
    torch._functorch.config.donated_buffer = False  # each backward graph runs many times
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    kernels = "Triton kernels" if use_triton(device) else "torch twins"
    threads = f"{torch.get_num_threads()} {platform.machine()} CPU threads"
    hardware = torch.cuda.get_device_name() if on_gpu else threads
    lines: list[str] = []

    def say(*more: str) -> None:
        lines.extend(more)
        print(*more, sep="\n", flush=True)

    names = "".join(f"{name:>9}" for name in CONTENDERS)
    say(
        f"The {kernels} on {hardware}. Heads of {WIDTH} in {DTYPE}; bytes are read plus written.",
        f"{'':42}{'GB/s':^36}{'':9}{'host us a call':^36}".rstrip(),
        f"{'model':10}{'ranks':>5}  {'operation':17}{'MB':>8}{names}{'of copy':>9}{names}",
    )
    rows = []
    for model, ranks in SHAPES[device.type]:
        for row in measure(model, ranks, device, arguments.compile_all or ranks == COMPILED_RANKS):
            rows.append(row)
            say(
                f"{row.model:10}{ranks:5}  {row.operation:17}{row.bytes_moved / 1e6:8.1f}"
                f"{cells(row.gb_per_s, 1)}{row.over('copy'):9.0%}{cells(row.host_us, 0)}"
            )

    say("", "One rank's attention forward with no link, in ms and over plain SDPA")
    chunked = {}
    for model, ranks in CHUNKED_SHAPES[device.type]:
        ms = chunked[f"{model.name} on {ranks} ranks"] = chunk_ms(model, ranks, device)
        parts = (f"{name} {value:7.2f} ({value / ms['SDPA']:.2f})" for name, value in ms.items())
        say(f"{model.name:10}{ranks:5}  {'  '.join(parts)}")
    verdicts = [verdict(target, rows) for target in TARGETS[device.type]]
    say("", *verdicts)
    if not on_gpu:
        say(*(f"no GPU at least {n:<5g}{op} over {other}" for op, other, n in TARGETS["cuda"]))

    results = {
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "hardware": hardware,
        "torch": torch.__version__,
        "kernels": kernels,
        "rows": [row._asdict() for row in rows],
        "chunk_ms": chunked,
        "targets": verdicts,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "kernels.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.output / "kernels.txt").write_text("\n".join(lines) + "\n")
    print(f"Wrote kernels.json and kernels.txt to {arguments.output}")


if __name__ == "__main__":
    main()
