"""Peak memory for each token of a rank in a checkpointed step, and so the longest sequence.

A width is one token's hidden state. What each layer keeps is the slope between two depths, and the
working set is the rest of the slope between lengths. With CUDA, this process is one rank of 8 on
torch's fake backend, with real shapes. That also runs under the stand-in driver:

    .venv-diffsynth/bin/python tests/stand_in_gpu/run.py -m stand_in_gpu.longest

Without CUDA, 2 real ranks train a narrow Llama on short documents.
"""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn

import seqweave as sw
from benchmarks import memory, timing
from benchmarks.arguments import positive
from benchmarks.echoes import RANKS, among_echoes
from benchmarks.report import verdict
from benchmarks.scaling import cluster
from benchmarks.suites import Target
from seqweave import launch
from seqweave.integrations.transformers.length import Sizes, Step
from seqweave_ops import backend

KEEP, RERUN, OFFLOAD = MODES = "default", "keep_attention=False", "offload=True"
MOST_KEPT = {KEEP: 2.1, RERUN: 1.1, OFFLOAD: 0.05}
MOST_WORKING = 10.0
FREE_BYTES = 70 * 2**30


class Shape(NamedTuple):
    family: str
    width: int
    layers: int
    config: dict[str, Any]
    depths: tuple[int, int] = 3, 4  # Offloading leaves the last on the device.


def _heads(count: int, kv: int, width: int = 128) -> dict[str, int]:
    return {"num_attention_heads": count, "num_key_value_heads": kv, "head_dim": width}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN = {"vocab_size": 151936, "intermediate_size": 12288}
SHAPES = {
    "Llama-8B": Shape(
        "llama", 4096, 32, _heads(32, 8) | {"vocab_size": 128256, "intermediate_size": 14336}
    ),
    "Qwen3-8B": Shape("qwen3", 4096, 36, _heads(32, 8) | _QWEN),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 2048, 48, _heads(32, 4) | _QWEN | _EXPERTS),
    "LFM2-hybrid": Shape("lfm2", 2048, 16, _heads(32, 8, 64) | {"vocab_size": 65536}, (4, 8)),
    "Wan-14B": Shape("wan", 5120, 40, {"ffn_dim": 13824}),
}
WITH_TARGETS = "Llama-8B", "Qwen3-8B"
NARROW = Shape("llama", 128, 32, _heads(8, 2, 16) | {"intermediate_size": 448})


class Slopes(NamedTuple):
    working: float  # widths a token
    kept: float  # the same, by each layer
    fixed: float  # bytes at any length
    predicted: float | None  # the greatest peak, as `seqweave length` has it, over the measured


@contextmanager
def one_rank_on_nvlink() -> Iterator[dist.ProcessGroup]:
    """Its peers send zeros. A transfer holds its buffers until it is dropped, as NCCL's does."""

    def receive(_: object, recv: torch.Tensor, *others: object) -> object:
        return SimpleNamespace(wait=recv.zero_, buffers=others)

    transport = SimpleNamespace(
        **dict.fromkeys(("all_to_all", "all_gather", "reduce_scatter"), receive),
        **dict.fromkeys(
            ("all_reduce", "broadcast"), lambda _, x, __: SimpleNamespace(wait=lambda: x)
        ),
    )
    with (
        among_echoes() as group,
        backend.use("auto", transport),
        mock.patch("seqweave.attention.call.machine_of", lambda *_: cluster(RANKS, None)),
    ):
        yield group


def language_config(shape: Shape, depth: int) -> Any:
    config = shape.config | {"hidden_size": shape.width, "num_hidden_layers": depth}
    if shape.family == "lfm2":
        config["layer_types"] = ["conv", "conv", "conv", "full_attention"] * (depth // 4)
    return transformers.AutoConfig.for_model(
        shape.family, **config, max_position_embeddings=2**24, use_cache=False
    )


def language_step(
    shape: Shape, depth: int, tokens: int, offload: bool, document: int | None
) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    model = transformers.AutoModelForCausalLM.from_config(language_config(shape, depth))
    if offload:
        model.activation_checkpointing_enable(offload=True)
    else:
        model.gradient_checkpointing_enable()
    ids = torch.ones(1, tokens, dtype=torch.long)
    packing = {"position_ids": torch.arange(tokens)[None] % document} if document else {}
    return model, lambda: model(ids, labels=ids, **packing).loss


def _wan_step(shape: Shape, depth: int, tokens: int) -> tuple[nn.Module, Callable[[], Any]]:
    import diffusers

    model = diffusers.WanTransformer3DModel(**shape.config, num_layers=depth, rope_max_seq_len=4096)
    model.enable_gradient_checkpointing()
    inputs = torch.zeros(1, 16, tokens // 4096, 128, 128), torch.zeros(1), torch.zeros(1, 512, 4096)
    return model, lambda: model(*inputs).sample.mean()


def peak(
    group: dist.ProcessGroup, device: torch.device, shape: Shape, mode: str, depth: int, rows: int
) -> int:
    """Beyond the weights and their gradients."""
    tokens, is_cpu = rows * group.size(), device.type == "cpu"
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32 if is_cpu else torch.bfloat16)
    with device:
        if shape.family == "wan":
            model, loss = _wan_step(shape, depth, tokens)
        else:
            model, loss = language_step(shape, depth, tokens, mode == OFFLOAD, 64 * is_cpu)
    torch.set_default_dtype(torch.float32)
    sw.parallelize(model, group, keep_attention=mode != RERUN)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    found = memory.peak_bytes(lambda: loss().backward(), device)
    sw.unparallelize(model).to("meta")
    return int(timing.largest(found, group, device)) if is_cpu else found


def slopes(
    group: dist.ProcessGroup, device: torch.device, shape: Shape, mode: str, rows: Sequence[int]
) -> Slopes:
    """The steepest between the lengths, since a tile's memory may hide it at the shortest."""
    width = shape.width * (4 if device.type == "cpu" else 2)
    at, (few, more) = partial(peak, group, device, shape, mode), shape.depths
    peaks = [at(few, count) for count in rows]
    steps = zip(pairwise(rows), pairwise(peaks), strict=True)
    slope = [(high - low) / (b - a) / width for (a, b), (low, high) in steps]
    deeper = (at(more, rows[-1]) - at(more, rows[-2])) / (rows[-1] - rows[-2]) / width
    kept = (deeper - slope[-1]) / (more - few)
    fixed, predicted = peaks[-1] - slope[-1] * width * rows[-1], None
    if device.type == "cuda" and shape.family != "wan":
        step = Step(Sizes.of(language_config(shape, few)), RANKS, mode != RERUN, mode == OFFLOAD)
        predicted = step.peak(rows[-1]) / peaks[-1]
    return Slopes(max(slope) - few * kept, kept, fixed, predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rows", nargs="+", type=positive, metavar="N", help="tokens of a rank")
    parser.add_argument("--vocabularies", nargs="+", type=positive, default=[1024, 8192])
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", category=FutureWarning)
    if args.rows and (len(args.rows) < 2 or args.rows != sorted(set(args.rows))):
        parser.error("--rows takes at least two rising lengths")
    goals: list[Target] = []

    def show(name: str, shape: Shape, mode: str, found: Slopes, has_target: bool) -> None:
        each = (found.working + shape.layers * max(found.kept, 0)) * shape.width * 2
        longest = RANKS * (FREE_BYTES - found.fixed) / each
        cells = f"{found.working:8.1f}{found.kept:8.2f}{found.fixed / 2**30:11.2f}"
        cells += f"{longest / 1e6:11.2f}M" * torch.cuda.is_available()
        cells += "" if found.predicted is None else f"{found.predicted:11.2f}"
        print(f"{name:20}{mode:22}{cells}", flush=True)
        if has_target:
            goals.append(Target(f"{name}, {mode}: working set", found.working, MOST_WORKING))
            goals.append(Target(f"{name}, {mode}: kept", found.kept, MOST_KEPT[mode]))

    print(
        f"{'widths a token':42} working    kept  fixed GiB"
        + "  8 x 70 GiB  predicted" * torch.cuda.is_available()
    )
    if torch.cuda.is_available():
        rows = args.rows or [524288, 1048576]
        with one_rank_on_nvlink() as group:
            for name, shape in ((name, SHAPES[name]) for name in args.only):
                for mode in (x for x in args.modes if (x, shape.family) != (OFFLOAD, "wan")):
                    found = slopes(group, torch.device("cuda"), shape, mode, rows)
                    show(name, shape, mode, found, name in WITH_TARGETS)
    else:
        for words in args.vocabularies:
            shape = NARROW._replace(config=NARROW.config | {"vocab_size": words}, depths=(1, 2))
            for mode in (x for x in args.modes if x != OFFLOAD):
                found = launch.run(slopes, 2, shape, mode, args.rows or [32768, 65536])[0]
                show(f"{words} words", shape, mode, found, True)
    print(*map(verdict, goals), sep="\n")


if __name__ == "__main__":
    main()
