"""Time a Wan pipeline's denoising loop with its two guidance passes side by side.

Beside it run one process with one rank's cores, seqweave splitting only the sequence, and
diffusers' own context parallelism. More than 2 ranks make 2 lanes, which each split the sequence.
Without GPUs the model is small. On GPUs it has the shape of Wan 1.3B at 480p:

    torchrun --nproc-per-node 4 -m benchmarks.guidance
"""

import argparse
import copy
import os
import sys
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import seqweave as sw
from benchmarks import link, report
from benchmarks.arguments import positive
from benchmarks.timing import Step, Timing, interleave
from benchmarks.wan import PEER, WAN_1_3B, Shape, _model_and_inputs, _peer
from seqweave import launch

ALONE, GUIDANCE, SEQUENCE = "one process", "guidance", "sequence"


def _pipeline(model: nn.Module) -> Any:
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=None,
        transformer=copy.deepcopy(model).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _denoise(pipeline: Any, latents: Tensor, text: Tensor, steps: int) -> Tensor:
    prompts = {"prompt_embeds": text, "negative_prompt_embeds": -text}
    return pipeline(**prompts, latents=latents, num_inference_steps=steps, output_type="latent")[0]


def _check(runs: dict[str, Step], dtype: torch.dtype) -> None:
    """Warm all up, and make sure that they do the same work."""
    results: dict[str, Any] = {name: run() for name, run in runs.items()}
    for name, result in results.items():
        error = float((result - results[ALONE]).norm() / results[ALONE].norm())
        if not error <= (1e-4 if dtype == torch.float32 else 5e-2):
            raise RuntimeError(f"{name} and {ALONE} differ by {error:.1e}")


def measure(
    group: dist.ProcessGroup, device: torch.device, shape: Shape, steps: int, repeats: int
) -> dict[str, Timing]:
    diffusers.logging.set_verbosity_error()
    model, (latents, _, text) = _model_and_inputs(shape, device)
    pipelines = {name: _pipeline(model) for name in (ALONE, GUIDANCE, SEQUENCE, PEER)}
    sw.parallelize(pipelines[GUIDANCE], init_device_mesh(device.type, (2, group.size() // 2)))
    sw.parallelize(pipelines[SEQUENCE], group)
    _peer(pipelines[PEER].transformer, group.size())
    runs: dict[str, Step] = {
        name: partial(_denoise, pipeline, latents, text, steps)
        for name, pipeline in pipelines.items()
    }
    _check(runs, latents.dtype)
    if group.rank():  # The others leave the machine to the first.
        runs[ALONE] = lambda: None
    return interleave(runs, group, device, repeats)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.guidance",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--ranks", type=positive, default=2, help="ranks to start, outside torchrun (2)")
    add("--steps", type=positive, default=4, help="denoising steps in a call (4)")
    add("--repeats", type=positive, default=3, help="rounds (3)")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for the JSON")
    for field in fields(Shape):
        option = f"--{field.name.replace('_', '-')}"
        add(option, type=positive, default=argparse.SUPPRESS, metavar="N")
    return parser


def main() -> None:
    args = _parser().parse_args()
    ranks = int(os.environ["WORLD_SIZE"]) if launch.under_torchrun() else args.ranks
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    custom = {f.name: getattr(args, f.name) for f in fields(Shape) if f.name in args}
    shape = replace(WAN_1_3B if on_gpus else Shape(), **custom)
    if ranks % 2 or shape.tokens % ranks or shape.heads % ranks:
        sys.exit(f"this needs an even number of ranks that divides the tokens and --heads: {shape}")
    if not on_gpus:
        link.enter_private_network(needed=False)

    timings = launch.run(measure, ranks, shape, args.steps, args.repeats)[0]
    if launch.is_leader():
        print(f"Wan on {ranks} ranks: {shape.tokens} tokens, {args.steps} steps of 2 passes")
        for name, timing in timings.items():
            moved = f"{timing.wire_bytes / 2**20:8.1f} MiB" if timing.wire_bytes else ""
            speedup = timings[ALONE].median / timing.median
            took = f"{timing.median * 1e3:9.1f} ms{timing.spread:6.0%}"
            print(f"  {name:12}{took}{speedup:7.2f}x{moved}")
        content = report.environment(ranks, on_gpus)
        content["versions"][PEER] = diffusers.__version__
        content |= {"shape": shape, "steps": args.steps, "results": timings}
        report.write_json(args.output / "guidance.json", content)
        print(f"wrote {args.output / 'guidance.json'}")


if __name__ == "__main__":
    main()
