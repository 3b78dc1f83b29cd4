"""Real text, split unevenly over two ranks in a pretrained language model.

    python examples/smollm2.py [hub name or folder]

SmolLM2 has 9 query heads and 3 key heads, and neither divides by 2. Needs transformers.
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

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


def split_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    group: dist.ProcessGroup,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers gives [B, H, s, D] and takes [B, s, H, D]. One unpadded text needs no mask."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    window = (sliding_window - 1, 0) if sliding_window else None
    return sw.attention(q, k, v, group, is_causal=True, scale=scaling, window=window), None


@torch.no_grad()
def on_rank(group: dist.ProcessGroup, device: torch.device, name: str) -> tuple[float, str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)

    # Any split will do: here the first rank takes two shares, and each other rank one.
    first, second, *rest = torch.arange(ids.shape[1], device=device).tensor_split(group.size() + 1)
    own = [torch.cat([first, second]), *rest][group.rank()]
    expected = model(ids, use_cache=False).logits[:, own]

    AttentionInterface.register("seqweave", partial(split_attention, group=group))
    model.set_attn_implementation("seqweave")
    logits = model(ids[:, own], position_ids=own[None], use_cache=False).logits

    error = float((logits - expected).abs().max() / expected.abs().max())
    return error, (
        f"rank {group.rank()}: tokens {own[0]} to {own[-1]}, {transport_name()} backend, "
        f"relative error of logits {error:.1e}, "
        f"next token {tokenizer.decode(logits[0, -1].argmax())!r}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare split logits with one process's.")
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    name = parser.parse_args().model
    os.environ.setdefault("SEQWEAVE_BACKEND", "native")
    errors, summaries = zip(*launch.run(on_rank, 2, name), strict=True)
    if launch.is_leader():
        print(*summaries, sep="\n")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"mismatch: the logits differ from one process's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
