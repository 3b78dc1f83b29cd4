"""Rules for convolutions and their kin: halos from the neighbours, and shared statistics."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.collectives import all_gather, halo_pad
from seqweave.sharded import runs
from seqweave.sharded.names import name_of
from seqweave.sharded.pointwise import on_rows
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import will_check
from seqweave.sharded.tensor import local, operand, placed, rule
from seqweave.tensors import at_least_fp32


def _axis(x: Any, count: int) -> int | None:
    """Which of the last `count` dimensions is cut, if every rank has one run of it."""
    if not isinstance(x, Sharded) or not runs.is_simple(x.cut.runs, x.cut.ranks.size):
        return None
    axis = x.cut.dim - x.ndim + count
    return axis if axis >= 0 else None


def _is_by_samples(x: Any, count: int) -> bool:
    if not isinstance(x, Sharded) or x.cut.dim != 0 or x.ndim != count + 2:
        return False
    return all([runs.held(x.cut.runs, rank) > 0 for rank in range(x.cut.ranks.size)])


def _weights(x: Sharded, *weights: Tensor | None) -> list[Any]:
    return [operand(weight, x.cut.ranks) for weight in weights]


def _each(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * count if len(values) == 1 else values


def _edges(lengths: Sequence[int]) -> list[int]:
    return [sum(lengths[:index]) for index in range(len(lengths) + 1)]


def _with_halo(x: Sharded, needs: Sequence[tuple[int, int]]) -> Tensor:
    """This rank's span among every rank's `needs`, with zeros past the ends."""
    dim, ranks = x.cut.dim, x.cut.ranks
    sizes = [length for length, _ in x.cut.runs]
    edges, before, after = _edges(sizes), 0, 0
    for rank, (start, stop) in enumerate(needs):
        before = edges[rank] - start if edges[rank] - start > before else before
        after = stop - edges[rank + 1] if stop - edges[rank + 1] > after else after
    rows, (start, stop) = local(x), needs[ranks.rank]
    if before or after:
        check = will_check(ranks)
        rows = halo_pad(rows, dim, (before, after), ranks.group, sizes=sizes, check=check)
    return rows.narrow(dim, start - edges[ranks.rank] + before, stop - start)


def _windows(x: Sharded, extent: int, stride: int, padding: int) -> tuple[Tensor, runs.Runs] | None:
    """The rows for this rank's windows, and whose each is: that of the rank with its middle."""
    edges = _edges([length for length, _ in x.cut.runs])
    count = (edges[-1] + 2 * padding - extent) // stride + 1
    inner = [(edge + padding - (extent - 1) // 2 + stride - 1) // stride for edge in edges[1:-1]]
    spans = list(zip([0, *inner], [*inner, count], strict=True))
    if any([start >= stop for start, stop in spans]):
        return None
    needs = [(a * stride - padding, (b - 1) * stride - padding + extent) for a, b in spans]
    return _with_halo(x, needs), tuple([(b - a, rank) for rank, (a, b) in enumerate(spans)])


@rule("conv1d conv2d conv3d")
def _convolve(
    func: Any,
    x: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    kernel = weight.shape[2:]
    count, is_padded_same = len(kernel), isinstance(padding, str) and padding == "same"
    if _is_by_samples(x, count):
        rows = func(local(x), *_weights(x, weight, bias), stride, padding, dilation, groups)
        return placed(rows, x.cut)
    extents = [(n - 1) * step + 1 for n, step in zip(kernel, _each(dilation, count), strict=True)]
    axis = _axis(x, count)
    if axis is None or (is_padded_same and any([n % 2 == 0 for n in extents])):
        return NotImplemented
    if isinstance(padding, str):
        padding = [n // 2 if is_padded_same else 0 for n in extents]
    padding = _each(padding, count)
    found = _windows(x, extents[axis], _each(stride, count)[axis], padding[axis])
    if found is None:
        return NotImplemented
    padding[axis] = 0
    rows = func(found[0], *_weights(x, weight, bias), stride, padding, dilation, groups)
    return placed(rows, x.cut, None, found[1])


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve_transposed(
    func: Any,
    x: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    count = weight.ndim - 2
    axis = _axis(x, count)
    if axis is None:
        return NotImplemented
    padding, extra, step = (
        _each(padding, count),
        _each(output_padding, count),
        _each(stride, count)[axis],
    )
    extent = (weight.shape[2 + axis] - 1) * _each(dilation, count)[axis] + 1
    edges, cropped = _edges([length for length, _ in x.cut.runs]), padding[axis]
    length = (edges[-1] - 1) * step - 2 * cropped + extent + extra[axis]
    inner = [edge * step for edge in edges[1:-1]]
    spans = list(zip([0, *inner], [*inner, length], strict=True))
    if extent < step or inner[-1] >= length:
        return NotImplemented
    needs = [
        ((a + cropped - extent + step) // step, (b - 1 + cropped) // step + 1) for a, b in spans
    ]
    padding[axis] = extra[axis] = 0
    arguments = *_weights(x, weight, bias), stride, padding, extra, groups, dilation
    rank = x.cut.ranks.rank
    (start, stop), first = spans[rank], needs[rank][0] * step - cropped
    rows = func(_with_halo(x, needs), *arguments).narrow(x.cut.dim, start - first, stop - start)
    return placed(rows, x.cut, None, tuple([(b - a, r) for r, (a, b) in enumerate(spans)]))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _pool(
    func: Any,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    count, stride = int(name_of(func)[0][-2]), stride or kernel_size
    arguments = kernel_size, stride, padding, ceil_mode, *args
    if _is_by_samples(x, count):
        return placed(func(local(x), *arguments, **kwargs), x.cut)
    axis = _axis(x, count)
    if axis is None or ceil_mode or _each(padding, count)[axis]:
        return NotImplemented
    found = _windows(x, _each(kernel_size, count)[axis], _each(stride, count)[axis], 0)
    if found is None:
        return NotImplemented
    return placed(func(found[0], *arguments, **kwargs), x.cut, None, found[1])


@rule("pad")
def _pad(
    func: Any, x: Sharded, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    cut, pad = x.cut, list(pad)
    at, rank = 2 * (x.ndim - 1 - cut.dim), cut.ranks.rank
    if mode != "constant" and any([runs.held(cut.runs, r) == 0 for r in range(cut.ranks.size)]):
        return NotImplemented
    if at >= len(pad) or (pad[at] == 0 and pad[at + 1] == 0):
        return placed(F.pad(local(x), pad, mode, value), cut)
    (before, after), first, last = pad[at : at + 2], cut.runs[0], cut.runs[-1]
    is_inside = mode != "reflect" or (before < first[0] and after < last[0])
    if mode == "circular" or before < 0 or after < 0 or not is_inside:
        return NotImplemented
    pad[at] = before if first[1] in (rank, runs.EVERY) else 0
    pad[at + 1] = after if last[1] in (rank, runs.EVERY) else 0
    held = runs.tidy([(before, first[1]), *cut.runs, (after, last[1])])
    return placed(F.pad(local(x), pad, mode, value), cut, None, held)


@rule("interpolate")
def _interpolate(
    func: Any,
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    **rest: Any,
) -> Any:
    shape = x.shape
    count = len(shape) - 2
    if _is_by_samples(x, count):
        return placed(func(local(x), size, scale_factor, mode, **rest), x.cut)
    axis = _axis(x, count)
    if axis is None or (size is None) == (scale_factor is None):
        return NotImplemented
    length, sizes = shape[x.cut.dim], None if size is None else _each(size, count)
    times = sizes[axis] // length if sizes else int(_each(scale_factor, count)[axis])
    is_multiple = (
        sizes[axis] == times * length if sizes else times == _each(scale_factor, count)[axis]
    )
    if not is_multiple or (times != 1 and not mode.startswith("nearest")):
        return NotImplemented
    held = runs.scaled(x.cut.runs, times) or ()
    if sizes:
        sizes[axis] = runs.held(held, x.cut.ranks.rank)
    return placed(func(local(x), sizes, scale_factor, mode, **rest), x.cut, None, held)


@rule("pixel_shuffle pixel_unshuffle")
def _shuffle(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    (factor,) = *args, *kwargs.values()
    ratio = (factor, 1) if name_of(func)[0] == "pixel_shuffle" else (1, factor)
    held = None if _axis(x, 2) is None else runs.scaled(x.cut.runs, *ratio)
    return NotImplemented if held is None else placed(func(local(x), factor), x.cut, None, held)


@rule("group_norm")
def _group_norm(
    func: Any,
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Any:
    shape = x.shape
    if _is_by_samples(x, len(shape) - 2):
        weight, bias = _weights(x, weight, bias)
        return placed(F.group_norm(local(x), num_groups, weight, bias, eps), x.cut)
    if not isinstance(x, Sharded) or x.cut.dim < 2 or runs.has_copies(x.cut.runs):
        return NotImplemented
    rows, ranks, (batch, channels) = local(x), x.cut.ranks, shape[:2]
    counts = [runs.held(x.cut.runs, rank) for rank in range(ranks.size)]
    if any([count == 0 for count in counts]):
        return NotImplemented
    weight, bias = _weights(x, weight, bias)
    # Autocast has a say in it, and bad arguments get torch's message.
    dtype = F.group_norm(rows.new_zeros(2, channels), num_groups, weight, bias, eps).dtype
    groups = rows.to(at_least_fp32(dtype)).reshape(batch, num_groups, channels // num_groups, -1)
    own_mean = groups.mean((2, 3), True)
    centred = groups - own_mean
    squares = torch.linalg.vector_norm(centred, dim=(2, 3), keepdim=True).square()
    figures, check = torch.stack([own_mean, squares])[None], will_check(ranks)
    means, sums = all_gather(figures, 0, ranks.group, check=check).unbind(1)
    shares = [count / shape[x.cut.dim] for count in counts]
    mean = sum([share * theirs for share, theirs in zip(shares, means, strict=True)])
    apart = sum(
        [share * (theirs - mean).square() for share, theirs in zip(shares, means, strict=True)]
    )
    scale = torch.rsqrt(sums.sum(0) / (prod(shape[1:]) // num_groups) + apart + eps)
    scale = scale if weight is None else scale * weight.view(num_groups, -1, 1)
    shift = (own_mean - mean) * scale + (0 if bias is None else bias.view(num_groups, -1, 1))
    return placed(torch.addcmul(shift, centred, scale).view(rows.shape).to(dtype), x.cut)


@rule("batch_norm")
def _batch_norm(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """With running statistics it is pointwise."""
    if not isinstance(x, Sharded) or x.cut.dim == 1 or kwargs.get("training", True):
        return NotImplemented
    return on_rows(func, x, 0, args, kwargs)
