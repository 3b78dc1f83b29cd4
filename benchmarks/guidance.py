"""Time a Wan pipeline's denoising loop with its two guidance passes side by side.

Beside it run one process with one rank's cores, seqweave splitting only the sequence, and
diffusers' own context parallelism. More than 2 ranks make 2 lanes, which each split the sequence.
Without GPUs the model is small. On GPUs it has the shape of Wan 1.3B at 480p:

    torchrun --nproc-per-node 4 -m benchmarks.guidance
"""

import copy
import sys
from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import seqweave as sw
from benchmarks import link, report
from benchmarks.arguments import positive
from benchmarks.models import ALONE, beside_one_process, check_alike
from benchmarks.timing import Step, Timing, interleave
from benchmarks.wan import PEER, Shape, model_and_inputs, parser_for, setting_of, under_diffusers
from seqweave import launch

GUIDANCE, SEQUENCE = "guidance", "sequence"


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


def measure(
    group: dist.ProcessGroup, device: torch.device, shape: Shape, steps: int, repeats: int
) -> dict[str, Timing]:
    diffusers.logging.set_verbosity_error()
    model, (latents, _, text) = model_and_inputs(shape, device)
    pipelines = {name: _pipeline(model) for name in (ALONE, GUIDANCE, SEQUENCE, PEER)}
    sw.parallelize(pipelines[GUIDANCE], init_device_mesh(device.type, (2, group.size() // 2)))
    sw.parallelize(pipelines[SEQUENCE], group)
    under_diffusers(pipelines[PEER].transformer, group.size())
    runs: dict[str, Step] = {
        name: partial(_denoise, pipeline, latents, text, steps)
        for name, pipeline in pipelines.items()
    }
    check_alike(runs, latents.dtype)
    if group.rank():  # The others leave the machine to the first.
        runs[ALONE] = lambda: None
    return interleave(runs, group, device, repeats)


def main() -> None:
    parser = parser_for("guidance", __doc__)
    parser.add_argument("--steps", type=positive, default=4, help="denoising steps in a call (4)")
    args = parser.parse_args()
    ranks, on_gpus, shape = setting_of(args)
    if ranks % 2 or shape.tokens % ranks or shape.heads % ranks:
        sys.exit(f"this needs an even number of ranks that divides the tokens and --heads: {shape}")
    if not on_gpus:
        link.enter_private_network(needed=False)

    timings = launch.run(measure, ranks, shape, args.steps, args.repeats)[0]
    if launch.is_leader():
        print(f"Wan on {ranks} ranks: {shape.tokens} tokens, {args.steps} steps of 2 passes")
        print(beside_one_process(timings))
        content = {"shape": shape, "steps": args.steps, "results": timings}
        report.conclude(args.output / "guidance.json", ranks, on_gpus, content, [])


if __name__ == "__main__":
    main()
