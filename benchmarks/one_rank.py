"""One GPU's part in attention on 8, with no link: what the plan's kernels, packs and merges cost.

    python -m benchmarks.one_rank

This process plays ranks of torch's fake backend. Each transfer is a copy of random numbers on the
compute stream, so the times hold what moving the bytes costs the device, and nothing of the wire.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqweave as sw
from benchmarks import pipelines
from benchmarks.cases import PASSES, Case
from benchmarks.kernels import seconds
from benchmarks.local import each_document
from benchmarks.scaling import cluster
from benchmarks.workload import Workload
from seqweave.attention.races import RACES
from seqweave.check.ulysses import Attention, sdpa
from seqweave.plan import cost, search
from seqweave_ops import backend

RANKS = 8
BUDGET_MS = 150  # for the repeats of one step
_llama = partial(Case, 131072, 32, 8, 128, causal=True, dtype="bfloat16", model="Llama 8B")
_video = partial(Case, head_dim=128, dtype="bfloat16")
CASES = [
    _video(75600, 40, 40, model="Wan 14B"),
    _video(32760, 12, 12, model="Wan 1.3B"),
    _video(44520, 24, 24, model="Mochi", option="key mask"),
    _llama(),
    _llama(order="zigzag"),
    _llama(window=4096),
    _llama(documents=32),
    _llama(documents=256),
    Case(16384, 28, 4, 128, causal=True, dtype="bfloat16", model="Qwen 7B"),
]


@contextmanager
def playing(rank: int, device: torch.device, dtype: torch.dtype) -> Iterator[dist.ProcessGroup]:
    noise = torch.empty(0, dtype=dtype, device=device)

    def all_to_all(group: object, recv: Tensor, *_: object) -> SimpleNamespace:
        nonlocal noise
        if len(noise) < len(recv):
            noise = torch.randn_like(recv)
        recv.copy_(noise[: len(recv)])
        return SimpleNamespace(wait=lambda: recv)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    try:
        with backend.use("auto", SimpleNamespace(all_to_all=all_to_all)):
            yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def chosen(case: Case, direction: str) -> sw.Pipeline:
    """What "auto" takes on NVLink."""
    setting = cost.Setting(item_bytes=2, wire_bytes=2, training=direction == "backward")
    return search.finalists(case.problem(RANKS), cluster(RANKS, None), setting)[0].pipeline


def our_step(
    work: Workload, pipeline: sw.Pipeline, group: dist.ProcessGroup
) -> Callable[[], object]:
    options = {"chunks": pipeline, "sizes": work.sizes, "check": False, **work.options}
    return work.step(lambda q, k, v: sw.attention(q, k, v, group, **options))


def our_seconds(case: Case, direction: str, pipeline: sw.Pipeline, device: torch.device) -> float:
    """The slowest of the first, a middle and the last rank, where they differ."""
    times = []
    is_even = pipeline.row_groups == 1 and case.heads % RANKS == 0
    for rank in [RANKS // 2] if is_even else [0, RANKS // 2, RANKS - 1]:
        work = Workload(case, direction, rank, RANKS, device)
        with playing(rank, device, work.shard[0].dtype) as group:
            times.append(seconds(our_step(work, pipeline, group), device, BUDGET_MS))
    return max(times)


def local_kernels(work: Workload) -> dict[str, Attention]:
    """torch's ways to attend over the whole sequence."""
    case = work.case
    if not case.is_sparse:
        return {"SDPA": partial(sdpa, causal=case.causal, mask=work.options.get("attn_mask"))}
    edges = case.cu_seqlens or (0, case.tokens)
    lengths = torch.tensor([stop - start for start, stop in pairwise(edges)], device=work.device)
    document, window = torch.repeat_interleave(lengths), case.window or case.tokens

    def sees(sample: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        is_near = (key <= row) & (row - key <= window)
        return is_near & (document[row] == document[key]) if case.documents else is_near

    blocks = torch.compile(create_block_mask)(sees, 1, 1, case.tokens, case.tokens, work.device)
    compiled = torch.compile(flex_attention, dynamic=False)

    def flex(*qkv: Tensor) -> Tensor:
        swapped = (x.transpose(1, 2) for x in qkv)
        return compiled(*swapped, block_mask=blocks, enable_gqa=True).transpose(1, 2)

    few = case.documents and case.documents <= 32  # cuDNN builds a graph for each.
    return {"FlexAttention": flex} | ({"SDPA a document": each_document(case)} if few else {})


def compute_seconds(case: Case, direction: str, device: torch.device) -> tuple[float, str]:
    """An even share of the fastest local kernel's time, and its name."""
    work = Workload(case, direction, 0, RANKS, device)
    parts = next(n for n in (RANKS, 4, 2, 1) if case.kv_heads % n == 0)
    tensors = work.tensors(case.tokens, case.heads // parts, case.kv_heads // parts, seed=0)
    return min(
        (seconds(work.step(attend, tensors), device, BUDGET_MS) * parts / RANKS, name)
        for name, attend in local_kernels(work).items()
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    device = torch.device("cuda")
    torch._functorch.config.donated_buffer = False  # Backward is run many times.
    print(f"One rank of {RANKS} on {torch.cuda.get_device_name()}, in times the compute")
    print(f'{"pass":9}{"compute ms":>11}{"auto":>7}{"serial":>8}  kernel; "auto" chose')
    for case in CASES:
        print(case.shape)
        for direction in PASSES:
            compute, kernel = compute_seconds(case, direction, device)
            pipeline = chosen(case, direction)
            times = {x: our_seconds(case, direction, x, device) for x in {pipeline, sw.Pipeline()}}
            auto, serial = times[pipeline] / compute, times[sw.Pipeline()] / compute
            figures = f"{compute * 1e3:11.2f}{auto:7.2f}{serial:8.2f}"
            print(f"{direction:9}{figures}  {kernel}; {pipelines.label(pipeline)}", flush=True)
    for (kind, _), race in RACES.items():
        name = f"{kind.pattern} of {kind.reach}" + ", training" * kind.training
        print(f"{race.winner.name} won for {name}: {race.described()}")


if __name__ == "__main__":
    main()
