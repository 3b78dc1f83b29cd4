"""Time models that have no plan, beside one process and diffusers' own context parallelism.

One process has one rank's cores. Wan also runs on its built-in plan, which fuses norm and RoPE.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from benchmarks import link, report
from benchmarks.suites import Target
from benchmarks.timing import Step, Timing, interleave
from benchmarks.wan import (
    PEER,
    TEXT_TOKENS,
    TEXT_WIDTH,
    Shape,
    model_and_inputs,
    parser_for,
    setting_of,
    under_diffusers,
)
from seqweave import launch
from seqweave.integrations.diffusers import PLANS, Plan

ALONE, GENERAL, PLANNED = "one process", "no plan", "its plan"
Subject = tuple[nn.Module, Callable[[nn.Module], Any]]  # a model, and how to run it


def _sizes(shape: Shape) -> dict[str, int]:
    names = "num_attention_heads", "attention_head_dim", "num_layers"
    return dict(zip(names, (shape.heads, shape.head_dim, shape.layers), strict=True))


def _wan(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    model, inputs = model_and_inputs(shape, draw(1).device)
    return model, lambda model: model(*inputs, return_dict=False)


def _cogvideox(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    frame = {"sample_height": 2 * shape.height, "sample_width": 2 * shape.width}
    model = diffusers.CogVideoXTransformer3DModel(
        **_sizes(shape),
        **frame,
        sample_frames=4 * shape.frames - 3,
        text_embed_dim=TEXT_WIDTH,
        max_text_seq_length=TEXT_TOKENS,
    )
    inputs = draw(1, shape.frames, 16, *frame.values()), draw(1, TEXT_TOKENS, TEXT_WIDTH), draw(1)
    return model, lambda model: model(*inputs, return_dict=False)


def _flux(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    model = diffusers.FluxTransformer2DModel(
        **_sizes(shape) | {"num_layers": shape.layers // 2},
        num_single_layers=shape.layers - shape.layers // 2,
        joint_attention_dim=TEXT_WIDTH,
        axes_dims_rope=(shape.head_dim // 2, shape.head_dim // 4, shape.head_dim // 4),
    )
    inputs = draw(1, shape.tokens, 64), draw(1, TEXT_TOKENS, TEXT_WIDTH), draw(1, 768), draw(1)
    places = {"img_ids": draw(shape.tokens, 3), "txt_ids": draw(TEXT_TOKENS, 3)}
    return model, lambda model: model(*inputs, **places, return_dict=False)


def _sd3(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    rows, columns = shape.frames // 2 * shape.height, 2 * shape.width
    model = diffusers.SD3Transformer2DModel(
        **_sizes(shape),
        joint_attention_dim=TEXT_WIDTH,
        caption_projection_dim=shape.heads * shape.head_dim,
        pos_embed_max_size=max(rows, columns),
        dual_attention_layers=(0,),
    )
    latents, text = draw(1, 16, 2 * rows, 2 * columns), draw(1, TEXT_TOKENS, TEXT_WIDTH)
    inputs = latents, text, draw(1, 2048), draw(1)
    return model, lambda model: model(*inputs, return_dict=False)


def _wan_vae(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    latents = draw(1, 16, 2, shape.height, shape.width)
    return diffusers.AutoencoderKLWan(base_dim=shape.heads * 6), lambda vae: vae.decode(latents)


def _kl_vae(shape: Shape, draw: Callable[..., Tensor]) -> Subject:
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=tuple(shape.head_dim // 2 * n for n in (1, 2, 4, 4)),
    )
    latents = draw(1, 4, 2 * shape.height, 2 * shape.width)
    return model, lambda vae: vae.decode(latents)


SUBJECTS = {
    "Wan": _wan,
    "Flux": _flux,
    "CogVideoX": _cogvideox,
    "SD3.5": _sd3,
    "Wan VAE decode": _wan_vae,
    "KL VAE decode": _kl_vae,
}


def check_alike(runs: dict[str, Step], dtype: torch.dtype) -> None:
    """Warm all up, and make sure that they do the same work."""
    results: dict[str, Any] = {name: run() for name, run in runs.items()}
    for name, result in results.items():
        error = float((result - results[ALONE]).norm() / results[ALONE].norm())
        if not error <= (1e-4 if dtype == torch.float32 else 5e-2):
            raise RuntimeError(f"{name} and {ALONE} differ by {error:.1e}")


def beside_one_process(timings: dict[str, Timing]) -> str:
    lines = []
    for name, timing in timings.items():
        moved = f"{timing.wire_bytes / 2**20:8.1f} MiB" if timing.wire_bytes else ""
        speedup = timings[ALONE].median / timing.median
        took = f"{timing.median * 1e3:9.1f} ms{timing.spread:6.0%}"
        lines.append(f"  {name:12}{took}{speedup:7.2f}x{moved}")
    return "\n".join(lines)


@torch.no_grad()
def measure(
    group: dist.ProcessGroup, device: torch.device, name: str, shape: Shape, repeats: int
) -> dict[str, Timing]:
    diffusers.logging.set_verbosity_error()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    stock, run = SUBJECTS[name](shape, partial(torch.randn, device=device, dtype=dtype))
    models = {ALONE: stock.to(device, dtype).eval()}
    models[GENERAL] = sw.parallelize(copy.deepcopy(stock), group, plan=Plan())
    if type(stock).__name__ in PLANS:
        models[PLANNED] = sw.parallelize(copy.deepcopy(stock), group)
    if stock._cp_plan is not None:
        models[PEER] = under_diffusers(copy.deepcopy(stock), group.size())
    runs: dict[str, Step] = {key: lambda x=model: run(x)[0] for key, model in models.items()}
    check_alike(runs, dtype)
    if group.rank():  # The others leave the machine to the first.
        runs[ALONE] = lambda: None
    return interleave(runs, group, device, repeats)


def targets(results: dict[str, dict[str, Timing]]) -> Iterator[Target]:
    for name, timings in results.items():
        for other, most in (PLANNED, 1.03), (PEER, 1.0):
            if other in timings:
                ratio = timings[GENERAL].median / timings[other].median
                yield Target(f"{name} with no plan, over {other}", ratio, most)


def main() -> None:
    parser = parser_for("models", __doc__)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    args = parser.parse_args()
    ranks, on_gpus, shape = setting_of(args)
    if not on_gpus:
        link.enter_private_network(needed=False)
    results = {name: launch.run(measure, ranks, name, shape, args.repeats)[0] for name in args.only}
    if launch.is_leader():
        goals = list(targets(results))
        print(f"Forward on {ranks} ranks; the transformers have {shape.tokens} tokens")
        print(*(f"{name}\n{beside_one_process(x)}" for name, x in results.items()), sep="\n")
        content = {"shape": shape, "results": results}
        report.conclude(args.output / "models.json", ranks, on_gpus, content, goals)


if __name__ == "__main__":
    main()
