"""The host's time for one block of a diffusion model: stock, under diffusers' Ulysses, and split.

As in `benchmarks.host`, the tensors are so small that the time is the host's, and this process is
one rank of 8 on torch's fake backend. A block's time is the slope between a model of few blocks
and one of more, so what a forward costs once drops out.

    python -m benchmarks.blocks --only Wan --modes eager
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from benchmarks.arguments import positive
from benchmarks.echoes import RANKS, among_echoes
from benchmarks.report import verdict
from benchmarks.suites import Target
from benchmarks.timing import Step, synchronize
from benchmarks.wan import under_diffusers

STOCK, PEER, OURS = CONTENDERS = "stock", "diffusers", "seqweave"
EAGER, COMPILED = MODES = "eager", "compiled"
INFERENCE, TRAINING = PASSES = "inference", "training"
DEPTHS = 2, 10
WIDTH, TEXT_TOKENS, TOKENS = 8, RANKS, 2 * RANKS
HEADS = {"num_attention_heads": RANKS, "attention_head_dim": WIDTH}

Draw = Callable[..., Tensor]
Subject = tuple[nn.Module, dict[str, Any]]  # a model and its inputs
Times = dict[tuple[str, str], float]  # microseconds, by mode and contender


def _wan(depth: int, draw: Draw) -> Subject:
    model = diffusers.WanTransformer3DModel(
        **HEADS, in_channels=4, text_dim=WIDTH, freq_dim=WIDTH, ffn_dim=WIDTH, num_layers=depth
    )
    return model, {"hidden_states": draw(1, 4, TOKENS // 4, 4, 4)}


def _flux(double: int, single: int, draw: Draw) -> Subject:
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_layers=double,
        num_single_layers=single,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    return model, {
        "hidden_states": draw(1, TOKENS, 4),
        "pooled_projections": draw(1, WIDTH),
        "img_ids": draw(TOKENS, 3),
        "txt_ids": draw(TEXT_TOKENS, 3),
    }


def _qwen_image(depth: int, draw: Draw) -> Subject:
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_layers=depth,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    is_word = torch.arange(TEXT_TOKENS)[None] < TEXT_TOKENS - 2
    return model, {
        "hidden_states": draw(1, TOKENS, 4),
        "encoder_hidden_states_mask": is_word.to(draw(1).device),
        "img_shapes": [[(1, TOKENS // 4, 4)]],
    }


SUBJECTS: dict[str, Callable[[int, Draw], Subject]] = {
    "Wan": _wan,
    "Flux-double": lambda depth, draw: _flux(depth, 1, draw),
    "Flux-single": lambda depth, draw: _flux(1, depth, draw),
    "Qwen-Image": _qwen_image,
}


def step_of(
    subject: str, depth: int, mode: str, contender: str, training: bool, chunks: int = 1
) -> Step:
    device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    draw = partial(torch.randn, device=device, dtype=dtype)
    model, inputs = SUBJECTS[subject](depth, draw)
    inputs |= {"encoder_hidden_states": draw(1, TEXT_TOKENS, WIDTH), "timestep": draw(1)}
    model.to(device, dtype).train(training)
    if contender == PEER:
        under_diffusers(model, RANKS)
    elif contender == OURS:
        sw.parallelize(model, dist.group.WORLD, chunks=chunks)
    if mode == COMPILED:
        model.compile_repeated_blocks(fullgraph=True)
    weights = list(model.parameters())

    def step() -> None:
        with torch.set_grad_enabled(training):
            output = model(**inputs, return_dict=False)[0]
        if training:
            torch.autograd.grad(output.sum(), weights, allow_unused=True)

    return step


def _least_seconds(steps: Mapping[Any, Step], repeats: int) -> dict[Any, float]:
    """Interleaved, so that drift hits all alike. The device's own time is left out."""
    device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
    least = dict.fromkeys(steps, float("inf"))
    for _, (name, step) in itertools.product(range(repeats), steps.items()):
        for _ in range(2):  # The first brings the code back into the processor's caches.
            synchronize(device)
            start = time.perf_counter()
            step()
            least[name] = min(least[name], time.perf_counter() - start)
    return least


def measure(
    subject: str, training: bool, modes: Sequence[str], repeats: int, chunks: int = 1
) -> Times:
    """Stock eager is always among the results. diffusers is left out where it cannot run."""
    torch.compiler.reset()
    steps = {}
    for mode, contender in dict.fromkeys([(EAGER, STOCK), *itertools.product(modes, CONTENDERS)]):
        try:
            for depth in DEPTHS:
                step = step_of(subject, depth, mode, contender, training, chunks)
                step()
                steps[mode, contender, depth] = step
        except Exception as error:
            if contender != PEER:
                raise
            print(f"{PEER} cannot run {subject} {mode}: {str(error).splitlines()[0]}")
    seconds, (few, more) = _least_seconds(steps, repeats), DEPTHS
    return {
        (mode, contender): (took - seconds[mode, contender, few]) / (more - few) * 1e6
        for (mode, contender, depth), took in seconds.items()
        if depth == more
    }


def rows(case: str, times: Times) -> Iterator[str]:
    for mode in dict.fromkeys(mode for mode, _ in times):
        took = (times.get((mode, contender)) for contender in CONTENDERS)
        cells = ("" if x is None else f"{x:.0f} {x / times[EAGER, STOCK]:5.2f}x" for x in took)
        yield f"{f'{case}, {mode}':34}" + "".join(f"{cell:>14}" for cell in cells)


def targets(case: str, times: Times) -> Iterator[Target]:
    for mode, other in (EAGER, PEER), (COMPILED, STOCK):
        if (mode, OURS) in times and (EAGER, other) in times:
            ratio = times[mode, OURS] / times[EAGER, other]
            yield Target(f"{case}, {mode}, over {other} eager", ratio, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--repeats", type=positive, default=20)
    parser.add_argument("--chunks", type=positive, default=1, help="diffusers always has 1")
    args = parser.parse_args()
    diffusers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # What the fake backend receives may be any bits.
    goals: list[Target] = []
    print(f"{'us a block, and over stock eager':34}" + "".join(f"{x:>14}" for x in CONTENDERS))
    # The contenders share the blocks' code, and each needs graphs of its own.
    with among_echoes(), torch._dynamo.config.patch(recompile_limit=64):
        for subject, which in itertools.product(args.only, args.passes):
            times = measure(subject, which == TRAINING, args.modes, args.repeats, args.chunks)
            print(*rows(f"{subject} {which}", times), sep="\n", flush=True)
            goals += targets(f"{subject} {which}", times)
    print(*map(verdict, goals), sep="\n")


if __name__ == "__main__":
    main()
