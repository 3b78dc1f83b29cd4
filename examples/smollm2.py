"""A pretrained language model on real text, split over two ranks by one call.

    python examples/smollm2.py [hub name or folder]

SmolLM2 has 9 query heads and 3 key heads, and neither divides by 2. Needs transformers.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqweave as sw
from seqweave import launch
from seqweave_ops.backend import transport_name

TOLERANCE = 1e-4
TEXT = (
    "The ferry to the island of Marrowick leaves at dawn, and its captain is a woman named Odile. "
    "She has made the crossing for thirty years, through fog, sleet and the long calms of August. "
    "In the hold she carries flour, lamp oil, the post, and now and then a goat. The islanders set "
    "their clocks by her whistle, and the children run down to the pier to catch the ropes. One "
    "winter the harbour froze, and for nine days no boat could move. On the tenth morning the "
    "baker looked out of his window and saw a small figure walking over the ice, pulling a sledge "
    "piled with sacks and letters. He did not need to ask who it was. He put the kettle on, opened "
    "the door, and called out the name of the captain, which was"
)


def step(model: nn.Module, ids: Tensor, group: dist.ProcessGroup | None) -> dict[str, Tensor]:
    """The same code for one process and for many: every rank passes the whole text."""
    model.zero_grad()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    sw.average_grads(model, group)  # DDP or FSDP would do this
    with torch.no_grad():
        logits = model(ids, logits_to_keep=1, use_cache=False).logits
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
    return {"loss": loss.detach(), "gradients": torch.cat(gradients), "logits": logits}


def on_rank(group: dist.ProcessGroup, device: torch.device, name: str) -> tuple[list[float], str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    for weight_name, weight in model.named_parameters():
        weight.requires_grad_("self_attn" in weight_name)  # keeps the example small

    expected = step(model, ids, None)
    sw.parallelize(model, group)
    actual = step(model, ids, group)

    errors = {
        key: float((actual[key] - value).abs().max() / value.abs().max())
        for key, value in expected.items()
    }
    lines = [
        f"rank {group.rank()}: {ids.shape[1]} tokens in all, {transport_name()} backend, "
        f"loss {actual['loss']:.4f}, next token {tokenizer.decode(actual['logits'].argmax())!r}",
        *(f"  relative error of {key} {error:.1e}" for key, error in errors.items()),
    ]
    return list(errors.values()), "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Compare a split training step with one process's."
    )
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    name = parser.parse_args().model
    os.environ.setdefault("SEQWEAVE_BACKEND", "native")
    errors, summaries = zip(*launch.run(on_rank, 2, name), strict=True)
    if launch.is_leader():
        print(*summaries, sep="\n")
    if not all(error <= TOLERANCE for of_rank in errors for error in of_rank):
        sys.exit(f"mismatch: the results differ from one process's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
