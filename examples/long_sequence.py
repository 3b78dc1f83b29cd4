"""Train a pretrained language model on as long a sequence as the ranks can hold.

python examples/long_sequence.py --layers 2
torchrun --nproc-per-node 8 examples/long_sequence.py MODEL --tokens 4000000 --offload
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

import seqweave as sw
from seqweave import launch


def train(group: dist.ProcessGroup, device: torch.device, args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    model.model.layers = model.model.layers[: args.layers]
    model.activation_checkpointing_enable(offload=args.offload)
    sw.parallelize(model, group, keep_attention=not args.rerun_attention)

    mesh = DeviceMesh.from_group(group, device.type)
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None)
    for unit in *model.model.layers, model:  # Whole layers, so that no tile holds a collective.
        fully_shard(unit, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    ids = torch.arange(args.tokens, device=device)[None] % 1000  # your text, alike on all ranks
    for step in range(args.steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if group.rank() == 0:
            print(f"step {step}: loss {loss.item():.4f} on {args.tokens} tokens", flush=True)
    if group.rank() == 0 and device.type == "cuda":
        print(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    parser.add_argument("--tokens", type=int, default=4200)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--layers", type=int, help="train only the first so many")
    parser.add_argument("--offload", action="store_true", help="keep checkpoints on the host")
    parser.add_argument("--rerun-attention", action="store_true", help="keep half as much")
    launch.run(train, 2, parser.parse_args())


if __name__ == "__main__":
    main()
