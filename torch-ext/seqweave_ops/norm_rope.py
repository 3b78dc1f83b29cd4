"""RMS norm and rotation of [B, s, heads, width] tensors: Triton launchers and torch twins.

Forward happens inside `pack`, which takes a `Transform` for each tensor. Here are the statistics
that it needs first, and the backward. Shapes are the caller's to check.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# A block in fp32 stays in a core's cache through all of the twins' steps. On a GPU, blocks only
# bound the temporaries.
CPU_BLOCK_ELEMENTS = 1 << 18
GPU_BLOCK_ELEMENTS = 1 << 25


@dataclass(frozen=True, eq=False)
class Transform:
    """What happens to one tensor. Its own tensors are contiguous."""

    weight: Tensor | None  # [width] for a norm per head, [heads * width] for one across heads
    eps: float
    cos: Tensor | None  # [1 or B, s, pairs], in the dtype of the arithmetic
    sin: Tensor | None
    interleaved: bool
    inverse_rms: Tensor | None = None  # [s, B], from `with_statistics`

    def spans_heads(self, width: int) -> bool:
        return self.weight is not None and self.weight.numel() > width

    @functools.cached_property
    def turns(self) -> Tensor:
        assert self.cos is not None and self.sin is not None
        return torch.complex(self.cos, self.sin)


def arithmetic_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def with_statistics(transform: Transform, x: Tensor) -> Transform:
    """`transform`, ready to pack `x`. A norm across heads takes one pass over it first."""
    if not transform.spans_heads(x.shape[3]):
        return transform
    inverse_rms = x.new_empty(x.shape[1], x.shape[0], dtype=arithmetic_dtype(x))
    if x.numel():
        statistics_torch(x, transform.eps, inverse_rms)
    return replace(transform, inverse_rms=inverse_rms)


def backward(
    transform: Transform, grad: Tensor, x: Tensor | None, dtype: torch.dtype, weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x`, in `dtype`, and of the weight. Only a norm needs `x`."""
    dx, weight = grad.new_empty(grad.shape, dtype=dtype), transform.weight
    if not grad.numel():
        return dx, torch.zeros_like(weight) if weight is not None and weight_grad else None
    dweight = backward_torch(transform, grad, x, dx, weight_grad)
    return dx, None if dweight is None or weight is None else dweight.to(weight.dtype)


@torch.no_grad()
def statistics_torch(x: Tensor, eps: float, inverse_rms: Tensor) -> None:
    for rows, values in blocks(x, inverse_rms.dtype):
        inverse_rms[rows] = _inverse_rms(values.flatten(2), eps).squeeze(2).T


def forward_torch(
    transform: Transform, x: Tensor, first_row: int, first_head: int
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the rows of `x`, transformed. `x` starts at that row and head of its tensor."""
    weight, (heads, width) = transform.weight, x.shape[2:]
    if weight is not None:
        if transform.inverse_rms is not None:
            weight = weight.view(-1, width)[first_head : first_head + heads]
        weight = weight.to(arithmetic_dtype(x))
    for rows, values in blocks(x, arithmetic_dtype(x)):
        own_rows = slice(first_row + rows.start, first_row + rows.stop)
        if weight is not None:
            if transform.inverse_rms is None:
                values *= _inverse_rms(values, transform.eps)
            else:
                values *= transform.inverse_rms[own_rows].T[:, :, None, None]
            values *= weight
        _rotate(transform, values, own_rows, 1)
        yield rows, values


@torch.no_grad()
def backward_torch(
    transform: Transform, grad: Tensor, x: Tensor | None, dx: Tensor, weight_grad: bool
) -> Tensor | None:
    dtype = arithmetic_dtype(dx)
    weight = None if transform.weight is None else transform.weight.to(dtype)
    dweight = torch.zeros_like(weight) if weight is not None and weight_grad else None
    for rows, values in blocks(grad, dtype):
        _rotate(transform, values, rows, -1)
        if weight is not None and x is not None:
            # With a row for each norm, both kinds are one.
            grads = values.view(-1, weight.numel())
            normed = torch.empty_like(values).copy_(x[:, rows]).view_as(grads)
            inverse_rms = _inverse_rms(normed, transform.eps)
            products = normed.mul_(inverse_rms) * grads
            if dweight is not None:
                dweight += products.sum(0)
            along = products.mul_(weight).mean(1, keepdim=True)
            grads.mul_(weight).sub_(normed.mul_(along)).mul_(inverse_rms)
        dx[:, rows] = values
    return dweight


def blocks(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with a contiguous copy in `dtype` that the next one overwrites."""
    batch, rows, heads, width = x.shape
    elements = CPU_BLOCK_ELEMENTS if x.is_cpu else GPU_BLOCK_ELEMENTS
    step = max(elements // (batch * heads * width), 1)
    scratch = x.new_empty(batch * min(step, rows) * heads * width, dtype=dtype)
    for start in range(0, rows, step):
        run = slice(start, min(start + step, rows))
        source = x[:, run]
        yield run, scratch[: source.numel()].view(source.shape).copy_(source)


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    return norms.square_().div_(values.shape[-1]).add_(eps).rsqrt_()


def _rotate(transform: Transform, values: Tensor, rows: slice, direction: int) -> None:
    if transform.cos is None or transform.sin is None:
        return
    pairs = transform.cos.shape[2]
    rotating = values[..., : 2 * pairs]
    if transform.interleaved and values.shape[3] % 2 == 0:
        turns = transform.turns[:, rows, None]
        as_complex = torch.view_as_complex(rotating.unflatten(3, (pairs, 2)))
        as_complex *= turns if direction > 0 else turns.conj()
        return
    a, b = (
        (rotating[..., ::2], rotating[..., 1::2]) if transform.interleaved else rotating.chunk(2, 3)
    )
    cos, sin = transform.cos[:, rows, None], transform.sin[:, rows, None]
    from_a = a * sin
    a.mul_(cos).addcmul_(b, sin, value=-direction)
    b.mul_(cos).add_(from_a, alpha=direction)
