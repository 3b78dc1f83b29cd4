"""Attention on real ranks against torch's own on the whole tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import scaled_dot_product_attention

import seqweave
from seqweave.ranks.agreement import share
from seqweave_ops import backend

_COMPARED = ("out", "dq", "dk", "dv")
# Of the largest error, as a share of the largest value that one process gets in float64.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    is_causal: bool
    chunks: int | Literal["auto"]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        mask = "causal" if self.is_causal else "full"
        return f"{dtype:<9}{f'{self.heads}/{self.kv_heads}':<7}{mask:<8}{self.chunks:<7}"


_CASES = (
    Case(torch.float64, 6, 2, is_causal=True, chunks=3),
    Case(torch.float64, 5, 5, is_causal=False, chunks=2),
    Case(torch.float32, 8, 1, is_causal=False, chunks=1),
    Case(torch.float32, 9, 3, is_causal=True, chunks="auto"),
    Case(torch.float16, 8, 8, is_causal=False, chunks=2),
    Case(torch.bfloat16, 8, 2, is_causal=True, chunks=2),
)


def report(group: ProcessGroup, device: torch.device) -> tuple[list[str], bool]:
    """A table of every case, and whether all of them matched."""
    setups, errors = zip(*share(group, measure(group, device)), strict=True)
    worst = torch.tensor(errors, dtype=torch.float64).amax(0).tolist()  # amax keeps a NaN.

    lines = [f"seqweave {seqweave.__version__}, torch {torch.__version__}"]
    lines += [f"rank {rank}: {setup}" for rank, setup in enumerate(setups)]
    names = "".join(f"{name:>9}" for name in (*_COMPARED, "limit"))
    lines += ["", "Largest relative error against one process, on uneven shards:"]
    lines += [f"dtype    heads  mask    chunks {names}"]
    failures = 0
    for case, case_errors in zip(_CASES, worst, strict=True):
        limit = _TOLERANCE[case.dtype]
        matched = all(error <= limit for error in case_errors)
        failures += not matched
        figures = "".join(f"{figure:9.1e}" for figure in (*case_errors, limit))
        lines.append(f"{case}{figures}  {'ok' if matched else 'MISMATCH'}")
    return lines, not failures


def measure(group: ProcessGroup, device: torch.device) -> tuple[str, list[list[float]]]:
    """Give what this rank runs on, and its errors in each case."""
    kernels = "triton" if backend.use_triton(device) else "torch"
    setup = (
        f"{device} over {dist.get_backend(group)}, "
        f"{backend.transport_name()} backend, {kernels} pack kernels"
    )
    return setup, [_errors(case, group, device) for case in _CASES]


def _errors(case: Case, group: ProcessGroup, device: torch.device) -> list[float]:
    sizes = [29 + 13 * (rank % 3) for rank in range(group.size())]
    generator = torch.Generator().manual_seed(0)
    whole = [
        torch.randn(2, sum(sizes), heads, 32, generator=generator).to(case.dtype)
        for heads in (case.heads, case.kv_heads, case.kv_heads, case.heads)
    ]

    def shard(tensor: Tensor) -> Tensor:
        return tensor.split(sizes, dim=1)[group.rank()]

    def parallel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return seqweave.attention(q, k, v, group, is_causal=case.is_causal, chunks=case.chunks)

    def single(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=case.is_causal, enable_gqa=True)
        return out.transpose(1, 2)

    actual = _both_passes(parallel, [shard(tensor).to(device) for tensor in whole])
    expected = _both_passes(single, [tensor.double() for tensor in whole])
    return [
        ((ours.cpu() - shard(theirs)).abs().max() / theirs.abs().max()).item()
        for ours, theirs in zip(actual, expected, strict=True)
    ]


def _both_passes(attend: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
    *inputs, grad_out = tensors
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_out)]
