"""Bandwidth of pack and unpack, beside a plain copy, eager permutes and torch.compile of those.

python -m benchmarks.kernels
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.report import RESULTS, environment, write_json
from seqweave_ops.backend import use_triton
from seqweave_ops.layout import Block, Layout
from seqweave_ops.packing import pack, unpack

WIDTH = 128
DTYPE = torch.bfloat16
CONTENDERS = ("seqweave", "copy", "eager", "compiled")
Step = Callable[[], object]


class Model(NamedTuple):
    name: str
    tokens: int
    heads: int
    kv_heads: int


WAN_SMALL = Model("Wan 1.3B", 32_760, 12, 12)
SHORT = Model("short", 1_024, 24, 24)
MODELS = (
    Model("Wan 720p", 75_600, 40, 40),
    WAN_SMALL,
    Model("Mochi", 44_520, 24, 24),
    Model("Llama 8B", 32_768, 32, 8),
    SHORT,
)
GPU_SHAPES = [(model, ranks) for model in MODELS for ranks in (2, 4, 8)]
CPU_SHAPES = [(WAN_SMALL, 8), (SHORT, 2)]


@dataclass
class Row:
    model: str
    ranks: int
    operation: str
    bytes_moved: int  # read plus written
    gb_per_s: dict[str, float]
    host_us: dict[str, float]  # to queue one call; only on a GPU


def eager_pack(tensors: tuple[Tensor, ...], ranks: int) -> list[Tensor]:
    """[B, s, H, D] to [P, s, B, H/P, D] each, with heads padded to a multiple of the ranks."""
    padded = [F.pad(x, (0, 0, 0, -x.size(2) % ranks)) if x.size(2) % ranks else x for x in tensors]
    return [x.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4).contiguous() for x in padded]


def eager_unpack(received: Tensor, heads: int) -> Tensor:
    return received.permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3)[:, :, :heads]


def operations(
    model: Model, ranks: int, device: torch.device
) -> Iterator[tuple[str, int, dict[str, Step]]]:
    """One rank's side of a serial exchange: each operation, its bytes and its contenders."""
    rows = model.tokens // ranks
    counts = model.heads, model.kv_heads, model.kv_heads
    q, k, v = (torch.randn(1, rows, n, WIDTH, dtype=DTYPE, device=device) for n in counts)
    output = torch.empty_like(q)
    blocks = [
        Block(range(rows), *(range(r * n // ranks, (r + 1) * n // ranks) for n in counts[:2]))
        for r in range(ranks)
    ]
    for suffix, wire, scaled in ("", DTYPE, False), (", fp8", torch.float8_e4m3fn, True):
        inward = Layout(blocks, 1, (WIDTH, WIDTH, WIDTH), wire, scaled)
        outward = Layout(blocks, 1, (WIDTH, 0, 0), wire, scaled)
        received = pack(outward, (q, None, None))
        packing: dict[str, Step] = {"seqweave": partial(pack, inward, (q, k, v))}
        unpacking: dict[str, Step] = {
            "seqweave": partial(unpack, outward, received, (output, None, None))
        }
        unpacking["seqweave"]()
        torch.testing.assert_close(output, q, rtol=0.07 * scaled, atol=1e-4 * scaled)
        if not scaled:
            torch.compiler.reset()  # or the shapes would use up its allowance of recompilations
            for steps, eager, args in (
                (packing, eager_pack, ((q, k, v), ranks)),
                (unpacking, eager_unpack, (eager_pack((q,), ranks)[0], model.heads)),
            ):
                steps["eager"] = partial(eager, *args)
                steps["compiled"] = partial(torch.compile(eager, dynamic=False), *args)
        sent_bytes = inward.numel * wire.itemsize
        yield f"pack qkv{suffix}", q.nbytes + k.nbytes + v.nbytes + sent_bytes, packing
        yield f"unpack out{suffix}", received.nbytes + output.nbytes, unpacking


def seconds(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench  # times with events, and clears the L2 cache

        return do_bench(step, warmup=5, rep=40, return_mode="median") / 1e3
    step()
    return statistics.median(timeit.repeat(step, number=1, repeat=7))


def host_seconds(step: Step) -> float:
    """Too few calls are queued for the host ever to wait for the GPU."""
    return statistics.median(timeit.repeat(step, torch.cuda.synchronize, number=10, repeat=5)) / 10


def measure(model: Model, ranks: int, device: torch.device) -> Iterator[Row]:
    for operation, moved, steps in operations(model, ranks, device):
        source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=device)
        steps["copy"] = partial(torch.empty_like(source).copy_, source)
        rates = {name: moved / seconds(step, device) / 1e9 for name, step in steps.items()}
        host = {n: host_seconds(s) * 1e6 for n, s in steps.items()} if source.is_cuda else {}
        yield Row(model.name, ranks, operation, moved, rates, host)


def cells(values: dict[str, float], digits: int) -> str:
    return "".join(f"{values[n]:9.{digits}f}" if n in values else f"{'-':>9}" for n in CONTENDERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=RESULTS, help="folder for table and JSON")
    output = parser.parse_args().output
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    kernels = "Triton kernels" if use_triton(device) else "torch twins"
    where = (
        torch.cuda.get_device_name() if on_gpu else "the CPU, at fewer shapes, for want of a GPU"
    )
    names = "".join(f"{name:>9}" for name in CONTENDERS)
    lines = [
        f"The {kernels} on {where}. Heads of {WIDTH} in {DTYPE}; bytes are read plus written.",
        f"{'':41}{'GB/s':^36}{'':9}{'host us a call':^36}".rstrip(),
        f"{'model':10}{'ranks':>5}  {'operation':16}{'MB':>8}{names}{'of copy':>9}{names}",
    ]
    print(*lines, sep="\n", flush=True)
    rows = []
    for model, ranks in GPU_SHAPES if on_gpu else CPU_SHAPES:
        for row in measure(model, ranks, device):
            share = row.gb_per_s["seqweave"] / row.gb_per_s["copy"]
            rows.append(row)
            lines.append(
                f"{row.model:10}{ranks:5}  {row.operation:16}{row.bytes_moved / 1e6:8.1f}"
                f"{cells(row.gb_per_s, 1)}{share:9.0%}{cells(row.host_us, 0)}"
            )
            print(lines[-1], flush=True)
    write_json(
        output / "kernels.json", {**environment(1, on_gpu), "kernels": kernels, "rows": rows}
    )
    (output / "kernels.txt").write_text("\n".join(lines) + "\n")
    print(f"Wrote kernels.json and kernels.txt to {output}")


if __name__ == "__main__":
    main()
