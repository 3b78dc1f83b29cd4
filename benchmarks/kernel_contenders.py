"""What `benchmarks.kernels` times: each kernel, and the torch code that it replaces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave_ops import norm_rope
from seqweave_ops.layout import Block, Layout
from seqweave_ops.norm_rope import Transform, with_statistics
from seqweave_ops.packing import pack, unpack

WIDTH = 128
DTYPE = torch.bfloat16
EPS = 1e-6
Step = Callable[[], object]
Compile = Callable[[Callable], Callable] | None


class Model(NamedTuple):
    name: str
    tokens: int
    heads: int
    kv_heads: int
    norm: str | None  # "across" heads, or of each "head"
    interleaved: bool = True


WAN = Model("Wan 720p", 75_600, 40, 40, "across")
WAN_SMALL = Model("Wan 1.3B", 32_760, 12, 12, "across")
MOCHI = Model("Mochi", 44_520, 24, 24, "head")
LLAMA = Model("Llama 8B", 32_768, 32, 8, None, interleaved=False)
SHORT = Model("short", 1_024, 24, 24, "head")


class Operation(NamedTuple):
    name: str
    bytes_moved: int  # read plus written
    steps: dict[str, Step]


def eager_pack(tensors: tuple[Tensor, ...], ranks: int) -> list[Tensor]:
    """[B, s, H, D] to [P, s, B, H/P, D] each, with heads padded to a multiple of the ranks."""
    padded = [F.pad(x, (0, 0, 0, -x.size(2) % ranks)) if x.size(2) % ranks else x for x in tensors]
    return [x.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4).contiguous() for x in padded]


def eager_unpack(received: Tensor, heads: int) -> Tensor:
    return received.permute(2, 1, 0, 3, 4).contiguous().flatten(2, 3)[:, :, :heads]


def eager_statistics(x: Tensor) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)


def eager_transform(x: Tensor, transform: Transform, turns: Tensor | None) -> Tensor:
    """Given `turns`, as Wan rotates: in complex float64, for which Inductor writes no kernels."""
    if (weight := transform.weight) is not None:
        groups = x.flatten(2).unflatten(2, (-1, len(weight)))
        x = ((groups * eager_statistics(groups)).to(x.dtype) * weight).view(x.shape)
    if turns is not None:
        pairs = torch.view_as_complex(x.double().unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(3).to(x.dtype)
    cos, sin = transform.cos[:, :, None], transform.sin[:, :, None]
    shape, axis = ((-1, 2), 4) if transform.interleaved else ((2, -1), 3)
    a, b = x.unflatten(3, shape).unbind(axis)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(3).to(x.dtype)


def eager_path(
    qkv: tuple[Tensor, ...], transforms: list[Transform], ranks: int, turns: Tensor | None
) -> list[Tensor]:
    q, k = (eager_transform(x, t, turns) for x, t in zip(qkv, transforms, strict=False))
    return eager_pack((q, k, qkv[2]), ranks)


def operations(
    model: Model, ranks: int, device: torch.device, compiler: Compile
) -> Iterator[Operation]:
    """One rank's side of a serial exchange. With no `compiler`, nothing is compiled."""
    rows = model.tokens // ranks
    counts = model.heads, model.kv_heads, model.kv_heads
    qkv = tuple(torch.randn(1, rows, n, WIDTH, dtype=DTYPE, device=device) for n in counts)
    blocks = [
        Block(range(rows), *(range(r * n // ranks, (r + 1) * n // ranks) for n in counts[:2]))
        for r in range(ranks)
    ]
    yield from _copies(qkv, blocks, compiler)
    yield from _fused(model, qkv, blocks, compiler)


def _torch_steps(compiler: Compile, function: Callable, *args: object) -> dict[str, Step]:
    steps: dict[str, Step] = {"eager": partial(function, *args)}
    return steps | {"compiled": partial(compiler(function), *args)} if compiler else steps


def _copies(qkv: tuple[Tensor, ...], blocks: list[Block], compiler: Compile) -> Iterator[Operation]:
    q, output, ranks = qkv[0], torch.empty_like(qkv[0]), len(blocks)
    for suffix, wire, scaled in ("", DTYPE, False), (", fp8", torch.float8_e4m3fn, True):
        inward = Layout(blocks, 1, (WIDTH, WIDTH, WIDTH), wire, scaled)
        outward = Layout(blocks, 1, (WIDTH, 0, 0), wire, scaled)
        received = pack(outward, (q, None, None))
        packing: dict[str, Step] = {"seqweave": partial(pack, inward, qkv)}
        unpacking: dict[str, Step] = {
            "seqweave": partial(unpack, outward, received, (output, None, None))
        }
        unpacking["seqweave"]()
        torch.testing.assert_close(output, q, rtol=0.07 * scaled, atol=1e-4 * scaled)
        if not scaled:
            packing |= _torch_steps(compiler, eager_pack, qkv, ranks)
            unpacking |= _torch_steps(compiler, eager_unpack, eager_pack((q,), ranks)[0], q.size(2))
        moved = sum(x.nbytes for x in qkv) + inward.numel * wire.itemsize
        yield Operation(f"pack qkv{suffix}", moved, packing)
        yield Operation(f"unpack out{suffix}", received.nbytes + output.nbytes, unpacking)


def _fused(
    model: Model, qkv: tuple[Tensor, ...], blocks: list[Block], compiler: Compile
) -> Iterator[Operation]:
    q, k, _ = qkv
    angles = torch.randn(1, q.size(1), WIDTH // 2, dtype=torch.float64, device=q.device)
    cos, sin = angles.cos().float(), angles.sin().float()
    turns = torch.polar(torch.ones_like(angles), angles)[:, :, None] if model.interleaved else None
    channels = (WIDTH * (x.size(2) if model.norm == "across" else 1) for x in (q, k))
    weights = [model.norm and 1 + q.new_empty(n).normal_(std=0.1) for n in channels]
    transforms = [Transform(weight, EPS, cos, sin, model.interleaved) for weight in weights]
    layout = Layout(blocks, 1, (WIDTH, WIDTH, WIDTH), DTYPE)

    def measured() -> tuple[Transform, Transform, None]:
        return with_statistics(transforms[0], q), with_statistics(transforms[1], k), None

    def fused_path() -> Tensor:
        return pack(layout, qkv, measured())

    packed = torch.empty_like(q), torch.empty_like(k), torch.empty_like(k)
    unpack(layout, fused_path(), packed)
    for ours, x, transform in zip(packed, qkv, transforms, strict=False):
        torch.testing.assert_close(ours, eager_transform(x, transform, turns), rtol=0.02, atol=0.06)

    moved = 2 * sum(x.nbytes for x in qkv) + cos.nbytes + sin.nbytes
    yield Operation("fused pack", moved, {"seqweave": partial(pack, layout, qkv, measured())})
    if model.norm == "across":
        steps = {"seqweave": partial(with_statistics, transforms[0], q)}
        steps |= _torch_steps(compiler, eager_statistics, q.flatten(2))
        yield Operation("statistics q", q.nbytes, steps)
    arguments = qkv, transforms, len(blocks)
    steps = {"seqweave": fused_path, "eager": partial(eager_path, *arguments, turns)}
    if compiler:
        steps["compiled"] = partial(compiler(eager_path), *arguments, None)
    yield Operation("fused path", moved, steps)
    q_only = Layout(blocks, 1, (WIDTH, 0, 0), DTYPE)
    steps = {
        "seqweave": lambda: pack(q_only, qkv, (with_statistics(transforms[0], q), None, None)),
        "eager": lambda: eager_pack((eager_transform(q, transforms[0], turns),), len(blocks)),
    }
    yield Operation("fused path q", 2 * q.nbytes + cos.nbytes + sin.nbytes, steps)
    yield _backward(q, transforms[0], turns, compiler)


def _backward(
    q: Tensor, transform: Transform, turns: Tensor | None, compiler: Compile
) -> Operation:
    grad, normed = torch.randn_like(q), transform.weight is not None
    steps: dict[str, Step] = {
        "seqweave": partial(norm_rope.backward, transform, grad, q if normed else None, DTYPE, True)
    }
    leaves = [x.detach().requires_grad_() for x in (q, transform.weight) if x is not None]
    trained = Transform(
        leaves[1] if normed else None, EPS, transform.cos, transform.sin, transform.interleaved
    )
    results = {"eager": eager_transform(leaves[0], trained, turns)}
    if compiler:
        results["compiled"] = compiler(eager_transform)(leaves[0], trained, None)
    for name, result in results.items():
        steps[name] = partial(torch.autograd.grad, result, leaves, grad, retain_graph=True)
    return Operation("fused backward q", q.nbytes * (2 + normed) + 2 * transform.cos.nbytes, steps)
