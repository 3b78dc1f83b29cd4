"""Make one video on several ranks with a stock WanPipeline.

With no arguments the weights are tiny and random, and the video is compared with one process's:

    python examples/wan_video.py
    torchrun --nproc-per-node 8 examples/wan_video.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers \\
        --prompt "A cat walks through tall grass" --output cat.mp4
"""

import argparse
import sys
from pathlib import Path

import tiny_wan
import torch
import torch.distributed as dist
from diffusers import WanPipeline
from diffusers.utils import export_to_gif, export_to_video, numpy_to_pil

import seqweave as sw
from seqweave import launch

TOLERANCE = 1e-4
TINY = {"height": 80, "width": 48, "num_frames": 9, "num_inference_steps": 3}


def on_rank(group: dist.ProcessGroup, device: torch.device, args: argparse.Namespace) -> float:
    """Gives the largest error of a pixel, or 0 if there was no comparison."""
    if args.weights:
        half = torch.bfloat16 if device.type == "cuda" else torch.float32
        pipe = WanPipeline.from_pretrained(
            args.weights, dtype={"vae": torch.float32, "default": half}
        )
    else:
        pipe = tiny_wan.pipeline()
    pipe.to(device).set_progress_bar_config(disable=group.rank() > 0)
    sizes = {} if args.weights else dict(TINY)
    sizes |= {name: getattr(args, name) for name in TINY if getattr(args, name)}

    def generate():
        generator = torch.Generator().manual_seed(args.seed)
        return pipe(args.prompt, generator=generator, **sizes).frames[0]

    sw.parallelize(pipe, group)
    video = generate()  # whole, on every rank

    if args.output and group.rank() == 0:
        if args.output.suffix == ".gif":
            export_to_gif(numpy_to_pil(video), str(args.output), fps=16)
        else:
            export_to_video(video, str(args.output), fps=16)
    if args.weights:
        return 0.0
    sw.unparallelize(pipe)
    return float(abs(video - generate()).max())


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", nargs="?", help="a hub name or a folder")
    parser.add_argument("--prompt", default="A cat walks through tall grass")
    parser.add_argument("--seed", type=int, default=0)
    for name in TINY:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N")
    parser.add_argument("--output", type=Path, help=".gif, or .mp4 with imageio[ffmpeg] installed")
    parser.add_argument("--ranks", type=int, default=4, help="to start, outside torchrun (4)")
    args = parser.parse_args(argv)
    if args.weights:
        args.output = args.output or Path("video.gif")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent}")
    return args


def main() -> None:
    args = parse()
    errors = launch.run(on_rank, args.ranks, args)
    if launch.is_leader():
        print(f"made a video on {len(errors)} ranks" + f", in {args.output}" * bool(args.output))
        if not args.weights:
            print(f"largest error of a pixel against one process: {max(errors):.1e}")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"mismatch: the error is above {TOLERANCE}")


if __name__ == "__main__":
    main()
