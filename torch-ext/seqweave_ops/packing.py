"""Move blocks of q, k and v into a message buffer and back: Triton launchers and torch twins.

Each of `pack` and `unpack` is the other's backward. Neither records anything for autograd.
"""

import torch
from torch import Tensor

from .layout import FLOAT_DTYPES, MIN_SCALE, SCALED_PEAK, Layout, Piece

Tensors = tuple[Tensor | None, Tensor | None, Tensor | None]
Flags = tuple[bool, bool, bool]


def pack(layout: Layout, tensors: Tensors, *, device: torch.device | None = None) -> Tensor:
    """A new flat buffer that holds the layout's blocks of the [B, s, heads, width] `tensors`.

    They may have any strides and floating dtypes. `device` is needed only if all are None.
    """
    if device is None:
        device = next((tensor.device for tensor in tensors if tensor is not None), None)
    if device is None:
        raise ValueError("pack needs a tensor or device= to place its buffer, even an empty one")
    buffer = torch.empty(layout.numel, dtype=layout.dtype, device=device)
    _check_tensors(layout, tensors, buffer.device)
    if layout.numel:
        pack_torch(layout, buffer, tensors)
    return buffer


def unpack(
    layout: Layout, buffer: Tensor, tensors: Tensors, add: Flags = (False, False, False)
) -> None:
    """Write the buffer's blocks into `tensors`, or add them to those that `add` marks.

    Blocks may overlap only in a tensor that is added to. They are summed in their order, each sum
    taken in at least fp32 and rounded to the tensor's dtype.
    """
    if buffer.dtype != layout.dtype or buffer.shape != (layout.numel,):
        raise ValueError(
            f"the buffer must be {layout.dtype} [{layout.numel}], "
            f"not {buffer.dtype} {list(buffer.shape)}"
        )
    if not buffer.is_contiguous():
        raise ValueError("the buffer must be contiguous")
    _check_tensors(layout, tensors, buffer.device)
    if layout.numel:
        unpack_torch(layout, buffer, tensors, add)


@torch.no_grad()
def pack_torch(layout: Layout, buffer: Tensor, tensors: Tensors) -> None:
    for piece in layout.pieces:
        values = _select(tensors, piece)
        if piece.scales is not None:
            values = values.float()
            scales = values.abs().amax(-1, keepdim=True).clamp_(min=MIN_SCALE)
            scales.nan_to_num_(nan=torch.nan, posinf=torch.nan)
            piece.scales.of(buffer.view(torch.float32)).copy_(scales)
            values = (values * scales.reciprocal_()).mul_(SCALED_PEAK[layout.dtype])
        piece.data.of(buffer).copy_(values)


@torch.no_grad()
def unpack_torch(layout: Layout, buffer: Tensor, tensors: Tensors, add: Flags) -> None:
    for piece in layout.pieces:
        values = piece.data.of(buffer)
        if piece.scales is not None:
            scales = piece.scales.of(buffer.view(torch.float32))
            values = values.float().div_(SCALED_PEAK[layout.dtype]).mul_(scales)
        if add[piece.tensor]:
            _select(tensors, piece).add_(values)
        else:
            _select(tensors, piece).copy_(values)


def _select(tensors: Tensors, piece: Piece) -> Tensor:
    """The piece's rows and heads of its tensor, in one torch call where slicing takes two."""
    tensor = tensors[piece.tensor]
    assert tensor is not None
    strides = tensor.stride()
    offset = tensor.storage_offset() + piece.row * strides[1] + piece.head * strides[2]
    return tensor.as_strided(piece.data.shape, strides, offset)


def _check_tensors(layout: Layout, tensors: Tensors, device: torch.device) -> None:
    """Kernels and twins both address raw memory, so nothing later would notice a misfit."""
    for name, tensor, extent, width in zip(
        "qkv", tensors, layout.extents, layout.widths, strict=True
    ):
        if extent is None:
            continue
        rows, heads = extent
        shape = () if tensor is None else tensor.shape
        if (
            tensor is None
            or len(shape) != 4
            or (shape[0], shape[3]) != (layout.batch, width)
            or shape[1] < rows
            or shape[2] < heads
        ):
            raise ValueError(
                f"{name} must be [{layout.batch}, {rows} or more, {heads} or more, {width}], "
                f"not {None if tensor is None else list(shape)}"
            )
        if tensor.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{name} must be one of {FLOAT_DTYPES}, not {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the buffer is on {device}")
