"""Launches and cuDNN graphs of attention, as one rank of 8. As a script, it prints both tables."""

import contextlib
import itertools
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

import seqweave as sw
from stand_in_gpu import Trace, lone_rank, record

TOKENS = 131_072


class Passes(NamedTuple):
    forward: Trace
    backward: Trace


def inputs(rows, heads=32, kv_heads=8, width=128, dtype=torch.bfloat16):
    return [
        torch.empty(1, rows, count, width, dtype=dtype, device="cuda", requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    ]


def documents(count, tokens=TOKENS):
    return [0, *sorted(random.Random(0).sample(range(1, tokens), count - 1)), tokens]


def key_mask(tokens=TOKENS):
    return torch.ones(1, 1, 1, tokens, dtype=torch.bool, device="cuda")


def traced(attend, qkv):
    with record() as forward:
        out = attend(*qkv)
    with record() as backward:
        torch.autograd.grad(out, qkv, torch.empty_like(out))
    return Passes(forward, backward)


def warm_call(group, qkv=None, capture=False, **options):
    """The Passes of a second call of `sw.attention`, by default on a share of TOKENS."""
    qkv = qkv or inputs(TOKENS // group.size())
    with torch.cuda.stream(torch.cuda.Stream() if capture else None):
        stream = torch.cuda.current_stream()
        graph = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream) if capture else None
        for context in None, graph:
            with context or contextlib.nullcontext():
                passes = traced(lambda *qkv: sw.attention(*qkv, group, **options), qkv)
    return passes


def cudnn_graphs(group, lengths, heads=32, kv_heads=8, **options):
    """How many graphs causal calls at all `lengths` build. With no group, plain SDPA's."""
    graphs = set()
    for tokens in lengths:
        sizes = [tokens] if group is None else sw.shard_sizes(tokens, group.size())

        def attend(*qkv, sizes=sizes):
            if group is not None:
                return sw.attention(
                    *qkv, group, is_causal=True, check=False, sizes=sizes, **options
                )
            swapped = (x.transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(*swapped, is_causal=True, enable_gqa=True)

        qkv = inputs(sizes[0 if group is None else group.rank()], heads, kv_heads)
        if not graphs:
            traced(attend, qkv)  # The probe of the device builds a graph too.
        graphs = graphs.union(*(trace.cudnn_graphs for trace in traced(attend, qkv)))
    return len(graphs)


def table_of_calls(count=1000):
    """The arguments of `warm_call`, by the name of the row."""
    packed = {"cu_seqlens": documents(count)}
    causal = packed | {"is_causal": True}
    spans = list(itertools.pairwise(documents(count)))
    images = [(0, TOKENS, 0, TOKENS, True), *((*x, *x) for x in spans[::2])]
    return {
        "causal": {"is_causal": True},
        "a key mask": {"attn_mask": key_mask()},
        f"{count:,} causal documents": causal,
        "the documents, with a two-sided window of 64": packed | {"window": (64, 64)},
        "the causal documents, with a key mask": causal | {"attn_mask": key_mask()},
        "the causal documents, while a CUDA graph is captured": causal | {"capture": True},
        "a window of 1,024 with a key mask": {"window": (1023, 0), "attn_mask": key_mask()},
        f"chunked attention, {count:,} chunks": {"blocks": [(*x, *x, True) for x in spans]},
        f"block-causal, {count:,} frames": {"blocks": [(a, b, 0, b) for a, b in spans]},
        f"{count // 2:,} images in causal text": {"blocks": images},
    }


def main():
    with lone_rank() as group:
        print("| Call | Launches, forward / backward | With ten times as many |\n|---|---|---|")
        for (name, few), many in zip(
            table_of_calls().items(), table_of_calls(10_000).values(), strict=True
        ):
            calls = (warm_call(group, check=False, **options) for options in (few, many))
            cells = (f"{x.forward.launches:,} / {x.backward.launches:,}" for x in calls)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        lengths = random.Random(1).sample(range(8192, 65536), 50)
        print("\n| 50 lengths | cuDNN graphs |\n|---|---|")
        print(f"| plain SDPA | {cudnn_graphs(None, lengths)} |")
        for chunks in "auto", 1, 8, sw.Pipeline(2, row_groups=8, balance=1):
            print(f"| chunks={chunks!r} | {cudnn_graphs(group, lengths, chunks=chunks)} |")


if __name__ == "__main__":
    main()
