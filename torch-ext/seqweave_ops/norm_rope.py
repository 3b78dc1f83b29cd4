"""RMS norm and rotation of [B, s, heads, width] tensors: Triton launchers and torch twins.

Forward happens inside `pack`, which takes a `Transform` for each tensor. Here are the statistics
that it needs first, and the backward. Shapes are the caller's to check.
"""

import functools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import cpu_kernels, use_triton
from .launcher import form_of, launch
from .layout import FEW_ELEMENTS
from .words import STRIDE_BITS, check_fits, stride_words, word

# A block in fp32 stays in a core's cache through all of the twins' steps. On a GPU, blocks only
# bound the temporaries.
CPU_BLOCK_ELEMENTS = 1 << 18
GPU_BLOCK_ELEMENTS = 1 << 25
# Backward keeps about six fp32 values in registers for each of a thread's elements.
ELEMENTS_PER_WARP = 512
MIN_WARPS, MAX_WARPS = 4, 8  # more would leave a thread 128 registers, not 255
WARPS_PER_SM = 16  # in all, where each program keeps a sum for the weight
COUNT_BITS = 30  # of head vectors, which the kernels number in 32 bits


class _TransformFields(NamedTuple):
    weight: Tensor | None  # [width] for a norm per head, [heads * width] for one across heads
    eps: float
    cos: Tensor | None  # [1 or B, s, pairs], in the dtype of the arithmetic
    sin: Tensor | None
    interleaved: bool
    inverse_rms: Tensor | None = None  # [s, B], from `with_statistics`


class Transform(_TransformFields):
    """What happens to one tensor. Its own tensors are contiguous."""

    def spans_heads(self, width: int) -> bool:
        return self.weight is not None and self.weight.numel() > width

    @functools.cached_property
    def turns(self) -> Tensor:
        assert self.cos is not None and self.sin is not None
        return torch.complex(self.cos, self.sin)


def arithmetic_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def with_statistics(transform: Transform, x: Tensor) -> Transform:
    """`transform`, ready to pack `x`. A norm across heads takes one pass over it first."""
    if not transform.spans_heads(x.shape[3]):
        return transform
    return Transform(*transform[:5], _statistics(x, transform.eps))


def _statistics(x: Tensor, eps: float) -> Tensor:
    native = _native(x)
    inverse_rms: Tensor | None = native and native.inverse_rms(x, eps)
    if inverse_rms is None:
        inverse_rms = x.new_empty(x.shape[1::-1], dtype=arithmetic_dtype(x))
        if x.numel():
            (statistics_triton if use_triton(x.device) else statistics_torch)(x, eps, inverse_rms)
    return inverse_rms


def backward(
    transform: Transform, grad: Tensor, x: Tensor | None, dtype: torch.dtype, weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x`, in `dtype`, and of the weight. Only a norm needs `x`."""
    dx, weight = grad.new_empty(grad.shape, dtype=dtype), transform.weight
    if not grad.numel():
        return dx, torch.zeros_like(weight) if weight is not None and weight_grad else None
    if native := _native(grad):
        dweight = torch.empty_like(weight) if weight is not None and weight_grad else None
        if native.transform_backward(transform, grad, x, dx, dweight):
            return dx, dweight
    differentiate = backward_triton if use_triton(grad.device) else backward_torch
    dweight = differentiate(transform, grad, x, dx, weight_grad)
    return dx, None if dweight is None or weight is None else dweight.to(weight.dtype)


def _native(x: Tensor) -> Any:
    """The extension, if `x` is so small that starting a twin's many operators would take longer."""
    return cpu_kernels() if x.is_cpu and x.numel() <= 4 * FEW_ELEMENTS else None


def kernel_arguments(transform: Transform | None) -> tuple[Any, float, int, bool]:
    """(weight, inverse_rms, cos, sin, rows between samples), eps, pairs and interleaved."""
    if transform is None:
        return None, 0.0, 0, False
    samples, rows, pairs = (0, 0, 0) if transform.cos is None else transform.cos.shape
    step = word(("row count", rows if samples > 1 else 0, STRIDE_BITS))
    tensors = transform.weight, transform.inverse_rms, transform.cos, transform.sin
    return (*tensors, step), transform.eps, pairs, transform.interleaved


def statistics_triton(x: Tensor, eps: float, inverse_rms: Tensor) -> None:
    tile = _tile_shape(x, across=True)
    tokens = inverse_rms.numel()
    _launch(_kernels().statistics_kernel, tokens, MIN_WARPS, (x,), tile, (inverse_rms,), (eps,))


@torch.no_grad()
def statistics_torch(x: Tensor, eps: float, inverse_rms: Tensor) -> None:
    for rows, values in _blocks(x, inverse_rms.dtype):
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
    for rows, values in _blocks(x, arithmetic_dtype(x)):
        own_rows = slice(first_row + rows.start, first_row + rows.stop)
        if weight is not None:
            if transform.inverse_rms is None:
                values *= _inverse_rms(values, transform.eps)
            else:
                values *= transform.inverse_rms[own_rows].T[:, :, None, None]
            values *= weight
        _rotate(transform, values, own_rows, 1)
        yield rows, values


def backward_triton(
    transform: Transform, grad: Tensor, x: Tensor | None, dx: Tensor, weight_grad: bool
) -> Tensor | None:
    """Each program sums the weight's gradient over its own tiles, so the order is always one."""
    batch, rows, heads, width = grad.shape
    across = transform.spans_heads(width)
    tile = _tile_shape(grad, across)
    programs, warps = batch * rows if across else -(-batch * rows * heads // tile[0]), _warps(tile)
    sums = None
    if transform.weight is not None and weight_grad:
        programs = min(programs, _multiprocessors(grad.device) * WARPS_PER_SM // warps)
        sums = dx.new_empty(programs, transform.weight.numel(), dtype=arithmetic_dtype(dx))
    tables, *forms = kernel_arguments(transform)
    more = (tables, sums), (*forms, across)
    _launch(_kernels().backward_kernel, programs, warps, (grad, x, dx), tile, *more)
    return None if sums is None else sums.sum(0)


@torch.no_grad()
def backward_torch(
    transform: Transform, grad: Tensor, x: Tensor | None, dx: Tensor, weight_grad: bool
) -> Tensor | None:
    dtype = arithmetic_dtype(dx)
    weight = None if transform.weight is None else transform.weight.to(dtype)
    dweight = torch.zeros_like(weight) if weight is not None and weight_grad else None
    for rows, values in _blocks(grad, dtype):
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


@functools.cache
def _kernels() -> ModuleType:
    from . import norm_rope_kernels

    return norm_rope_kernels


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1


def _tile_shape(x: Tensor, across: bool) -> tuple[int, int]:
    heads, columns = (1 << (size - 1).bit_length() for size in x.shape[2:])
    # Odd widths move in narrow accesses, whose addresses would not fit a full tile's registers.
    elements = MIN_WARPS * ELEMENTS_PER_WARP // 4 * math.gcd(4, x.shape[3])
    return heads if across else min(max(elements // columns, 1), 128), columns


def _warps(tile: tuple[int, int]) -> int:
    return min(max(math.prod(tile) // ELEMENTS_PER_WARP, MIN_WARPS), MAX_WARPS)


def _launch(
    kernel: Any,
    programs: int,
    warps: int,
    tensors: tuple[Any, ...],
    tile: tuple[int, int],
    more: tuple[Any, ...],
    constants: tuple[Any, ...],
) -> None:
    batch, rows, heads, width = tensors[0].shape
    check_fits("count of head vectors", batch * rows * heads, COUNT_BITS)
    units, strides = stride_words(tensors, (width,) * len(tensors))
    # Left to choose a limit itself, NVIDIA's assembler at times spills to fit one more program.
    small = warps == MIN_WARPS and tensors[-1].dtype != torch.float64
    registers = {} if torch.version.hip else {"maxnreg": 128 if small else 255}
    constants = units, heads, width, *tile, *constants
    pointers = [x for each in more for x in (each[:-1] if isinstance(each, tuple) else (each,))]
    form = form_of(constants, (*tensors, *pointers))
    arguments = tensors, strides, batch, batch * rows, *more, *constants
    options = {"num_warps": warps, "enable_fp_fusion": True, **registers}
    launch(kernel, programs, arguments, form, tensors[0].device, **options)


def _blocks(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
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
