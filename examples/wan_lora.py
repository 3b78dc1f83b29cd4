"""Train a Wan LoRA under FSDP2 with checkpointing, with each video split over several ranks.

With no arguments the weights are tiny and random, and the result is compared with one process's:

    python examples/wan_lora.py
    torchrun --nproc-per-node 8 examples/wan_lora.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers \\
        --samples samples.safetensors --sequence-ranks 4 --steps 1000 --output my-lora

The samples are `latents`, [N, C, F, H, W] as the transformer takes them, and `prompt_embeds`,
[N, T, D]. Without that file they are random. `pipe.load_lora_weights("my-lora")` loads the result.
"""

import argparse
import sys
from collections.abc import Sequence

import tiny_wan
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import seqweave as sw
from seqweave import launch

TOLERANCE = 1e-4


def load_model(weights: str | None) -> WanTransformer3DModel:
    if weights:
        model = WanTransformer3DModel.from_pretrained(weights, subfolder="transformer")
    else:
        model = tiny_wan.transformer()
    torch.manual_seed(0)  # Every rank must start from the same adapter.
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.requires_grad_(False).add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=targets))
    model.enable_gradient_checkpointing()
    return model.train()


def load_samples(path: str | None, model: WanTransformer3DModel) -> dict[str, Tensor]:
    if path:
        return load_file(path)
    generator = torch.Generator().manual_seed(0)
    return {
        "latents": torch.randn(4, model.config.in_channels, 3, 10, 6, generator=generator),
        "prompt_embeds": torch.randn(4, 7, model.config.text_dim, generator=generator),
    }


def uses_bfloat16(args: argparse.Namespace, device: torch.device) -> bool:
    return args.weights is not None and device.type == "cuda"


def flow_matching_loss(
    model: WanTransformer3DModel, samples: dict[str, Tensor], draw: int, device: torch.device
) -> Tensor:
    """`draw` decides the sample and its noise, so the ranks that share a video get the same."""
    index = draw % len(samples["latents"])
    clean, text = (samples[key][index, None].float() for key in ("latents", "prompt_embeds"))
    generator = torch.Generator().manual_seed(draw)
    noise, sigma = torch.randn(clean.shape, generator=generator), torch.rand(1, generator=generator)
    inputs = clean.lerp(noise, sigma), 1000 * sigma, text
    velocity = model(*(x.to(device) for x in inputs)).sample
    return F.mse_loss(velocity.float(), (noise - clean).to(device))


def train(
    model: WanTransformer3DModel,
    args: argparse.Namespace,
    replicas: int,
    mine: Sequence[int],
    device: torch.device,
) -> dict[str, Tensor]:
    """Each step takes one sample for each of `replicas`, of which this process runs `mine`."""
    samples = load_samples(args.samples, model)
    adapter = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(adapter.values(), lr=args.learning_rate)
    for step in range(args.steps):
        for replica in mine:
            with torch.autocast(device.type, torch.bfloat16, uses_bfloat16(args, device)):
                loss = flow_matching_loss(model, samples, step * replicas + replica, device)
            (loss / len(mine)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and isinstance(model, FSDPModule):
            print(f"step {step}: loss {loss.item():.4f}")
    return {name.replace(".default", ""): p.detach() for name, p in adapter.items()}


def on_rank(group: dist.ProcessGroup, device: torch.device, args: argparse.Namespace) -> float:
    """Gives the relative error of the trained weights, or 0 if there was no comparison."""
    replicas, remainder = divmod(group.size(), args.sequence_ranks)
    if remainder:
        raise ValueError(f"--sequence-ranks must divide the {group.size()} ranks")
    shape, names = (replicas, args.sequence_ranks), ("data", "sequence")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)

    model = sw.parallelize(load_model(args.weights), mesh["sequence"])
    # FSDP averages the gradients over all ranks, the sequence's among them, as seqweave expects.
    everyone = init_device_mesh(device.type, (group.size(),))
    half = torch.bfloat16 if uses_bfloat16(args, device) else None
    # Timesteps and RoPE tables must stay in float32, so autocast stands in for casting the inputs.
    precision = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=everyone, mp_policy=precision)
    fully_shard(model, mesh=everyone)

    shards = train(model, args, replicas, [mesh["data"].get_local_rank()], device)
    lora = {name: shard.full_tensor() for name, shard in shards.items()}
    if args.output and group.rank() == 0:
        WanPipeline.save_lora_weights(args.output, transformer_lora_layers=lora)
    if args.weights:
        return 0.0
    expected = train(load_model(None).to(device), args, replicas, range(replicas), device)
    errors = [(lora[name] - weight).norm() / weight.norm() for name, weight in expected.items()]
    return float(torch.stack(errors).max())


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", nargs="?", help="a hub name or a folder")
    parser.add_argument("--samples", metavar="FILE")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", metavar="FOLDER", help="where to save the LoRA")
    parser.add_argument("--ranks", type=int, default=4, help="to start, outside torchrun (4)")
    parser.add_argument("--sequence-ranks", type=int, default=2, help="that share a video (2)")
    return parser.parse_args(argv)


def main() -> None:
    args = parse()
    errors = launch.run(on_rank, args.ranks, args)
    if launch.is_leader() and not args.weights:
        print(f"relative error of the LoRA's weights against one process: {max(errors):.1e}")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"mismatch: the error is above {TOLERANCE}")


if __name__ == "__main__":
    main()
