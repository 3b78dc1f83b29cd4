"""Time and weigh models that call attention libraries themselves, on 2 ranks against one process.

A stand-in on SDPA's CPU kernel plays FlashAttention. One process's FlexAttention runs on seqweave's
CPU kernel, since torch's has no backward there.
"""

import argparse
import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from benchmarks.arguments import positive
from benchmarks.library_stand_ins import on_the_cpu
from benchmarks.memory import peak_bytes
from benchmarks.report import verdict
from benchmarks.research_models import MODELS
from benchmarks.suites import Target
from benchmarks.timing import interleave, largest
from seqweave import launch


def _flex_alone(*qkv: Tensor, block_mask: object) -> Tensor:
    swapped = (x.transpose(1, 2) for x in qkv)
    return sw.attention(*swapped, None, block_mask=block_mask).transpose(1, 2)


def _step(model: nn.Module, inputs: tuple[object, ...], trains: bool) -> None:
    with torch.set_grad_enabled(trains):
        out = model(*inputs)
    if trains:
        out.sum().backward()


def measure(
    group: dist.ProcessGroup, device: torch.device, name: str, width: int, tokens: int
) -> list[Target]:
    torch.manual_seed(0)
    targets = []
    with on_the_cpu():
        alone = MODELS[name](width, tokens)
        split, inputs = sw.parallelize(copy.deepcopy(alone), group), alone.inputs()
        alone.attend = _flex_alone
        for mode, trains in ("inference", False), ("training", True):
            steps = {x: partial(_step, m, inputs, trains) for x, m in (("1", alone), ("2", split))}
            for step in *steps.values(), steps["2"]:
                step()
            times = interleave(steps, group, device, 3)
            # The profiler misses a buffer that one of gloo's threads happens to free.
            peaks = {
                x: largest(min(peak_bytes(step, device) for _ in range(3)), group, device)
                for x, step in steps.items()
            }
            targets.append(
                Target(f"{name}, {mode}: time", times["2"].median / times["1"].median, 0.6)
            )
            targets.append(Target(f"{name}, {mode}: peak memory", peaks["2"] / peaks["1"], 0.6))
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--width", type=positive, default=256)
    parser.add_argument("--tokens", type=positive, default=4000)
    args = parser.parse_args()
    for name in args.only:
        targets = launch.run(measure, 2, name, args.width, args.tokens, device="cpu")[0]
        print(*map(verdict, targets), sep="\n", flush=True)


if __name__ == "__main__":
    main()
