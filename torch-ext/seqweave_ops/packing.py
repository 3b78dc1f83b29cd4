"""Move blocks of q, k and v into a message buffer and back: Triton launchers and torch twins.

Each of `pack` and `unpack` is the other's backward. Neither records anything for autograd.
On the CPU, the extension moves a message of small pieces in one call.
"""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import cpu_kernels, use_triton
from .launcher import form_of, launch
from .layout import ALIGNMENT, FLOAT_DTYPES, MIN_SCALE, SCALED_PEAK, Block, Layout, Piece
from .norm_rope import Transform, forward_torch, kernel_arguments
from .words import (
    BLOCKS_PER_LAUNCH,
    HEAD_BITS,
    OFFSET_BITS,
    ROW_BITS,
    TAG,
    TILE_BITS,
    check_fits,
    stride_words,
    word,
)

Tensors = tuple[Tensor | None, Tensor | None, Tensor | None]
Flags = tuple[bool, bool, bool]
Transforms = tuple[Transform | None, Transform | None, None]
AS_THEY_ARE = None, None, None
_CPU = torch.device("cpu")

# Four warps then have 64 bytes of bf16 a thread in flight, which also pays for their index sums.
TILE_ELEMENTS = 4096
# A transform also holds a weight, a cosine and a sine for each element, all in fp32.
TRANSFORM_TILE_ELEMENTS = 2048
MAX_TILE_VECTORS = 128
MAX_TILE_COLUMNS = 1024


def pack(
    layout: Layout,
    tensors: Tensors,
    transforms: Transforms = AS_THEY_ARE,
    *,
    device: torch.device | None = None,
) -> Tensor:
    """A new flat buffer that holds the layout's blocks of the [B, s, heads, width] `tensors`.

    They may have any strides and floating dtypes. q and k may be transformed on the way, and
    are still rounded once. `device` is needed only if all are None.
    """
    if device is None:
        device = next((tensor.device for tensor in tensors if tensor is not None), None)
    if device is None:
        raise ValueError("pack needs a tensor or device= to place its buffer, even an empty one")
    pieces = _native(layout) if device == _CPU else None
    buffer: Tensor | None = pieces and pieces.pack(tensors, transforms[:2])
    if buffer is not None:
        return buffer
    buffer = torch.empty(layout.numel, dtype=layout.dtype, device=device)
    _check_tensors(layout, tensors, buffer.device)
    if layout.numel:
        move = pack_triton if use_triton(buffer.device) else pack_torch
        move(layout, buffer, tensors, transforms)
    return buffer


def unpack(
    layout: Layout, buffer: Tensor, tensors: Tensors, add: Flags = (False, False, False)
) -> None:
    """Write the buffer's blocks into `tensors`, or add them to those that `add` marks.

    Blocks may overlap only in a tensor that is added to. They are summed in their order, each sum
    taken in at least fp32 and rounded to the tensor's dtype.
    """
    if buffer.is_cpu and (pieces := _native(layout)) and pieces.unpack(buffer, tensors, add):
        return
    if buffer.dtype != layout.dtype or buffer.shape != (layout.numel,):
        raise ValueError(
            f"the buffer must be {layout.dtype} [{layout.numel}], "
            f"not {buffer.dtype} {list(buffer.shape)}"
        )
    if not buffer.is_contiguous():
        raise ValueError("the buffer must be contiguous")
    _check_tensors(layout, tensors, buffer.device)
    if layout.numel:
        move = unpack_triton if use_triton(buffer.device) else unpack_torch
        move(layout, buffer, tensors, add)


def _native(layout: Layout) -> Any:
    """The layout as the extension's `Pieces`, if that is to move it. See csrc/pieces.h."""
    if not layout.has_small_pieces or (native := cpu_kernels()) is None:
        return None
    if native not in layout.launches:
        table = [(*p[:3], *p.data.shape, *p.data.strides[:3], p.data.offset) for p in layout.pieces]
        layout.launches[native] = native.Pieces(table, layout.numel, layout.dtype)
    return layout.launches[native]


def pack_triton(
    layout: Layout, buffer: Tensor, tensors: Tensors, transforms: Transforms = AS_THEY_ARE
) -> None:
    pointers, forms = _PLAIN if transforms == AS_THEY_ARE else _transform_arguments(transforms)
    launches = _launches(layout, False, False, forms[0])
    _launch(_kernels().pack_kernel, launches, layout, buffer, tensors, pointers, forms)


def _transform_arguments(transforms: Transforms) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The pack kernel's last arguments: those that hold tensors, and the constants."""
    (for_q, for_k, _), *forms = zip(*map(kernel_arguments, transforms), strict=True)
    return (for_q, for_k), (tuple([transform is not None for transform in transforms]), *forms)


_PLAIN = _transform_arguments(AS_THEY_ARE)


@torch.no_grad()
def pack_torch(
    layout: Layout, buffer: Tensor, tensors: Tensors, transforms: Transforms = AS_THEY_ARE
) -> None:
    for piece in layout.pieces:
        source, data = _select(tensors, piece), piece.data.of(buffer)
        slots = None if piece.scales is None else piece.scales.of(buffer.view(torch.float32))
        if (transform := transforms[piece.tensor]) is None:
            _write(source, data, slots)
            continue
        for rows, values in forward_torch(transform, source, piece.row, piece.head):
            _write(values, data[:, rows], None if slots is None else slots[:, rows])


def _write(values: Tensor, data: Tensor, scale_slots: Tensor | None) -> None:
    if scale_slots is not None:
        values = values.float()
        scales = values.abs().amax(-1, keepdim=True).clamp_(min=MIN_SCALE)
        scale_slots.copy_(scales.nan_to_num_(nan=torch.nan, posinf=torch.nan))
        values = (values * scales.reciprocal_()).mul_(SCALED_PEAK[data.dtype])
    data.copy_(values)


def unpack_triton(layout: Layout, buffer: Tensor, tensors: Tensors, add: Flags) -> None:
    launches = _launches(layout, add[0], add[1] or add[2])
    _launch(_kernels().unpack_kernel, launches, layout, buffer, tensors, (), (tuple(add),))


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


@functools.cache
def _kernels() -> ModuleType:
    """Imported at first use: Triton is slow to import, and the twins must run without it."""
    from . import packing_kernels

    return packing_kernels


class _Launches(NamedTuple):
    """The kernel arguments that depend on the layout alone."""

    constants: tuple[Any, ...]
    groups: list[tuple[int, tuple[int, ...]]]  # each launch's tile count and block words


def _launch(
    kernel: Any,
    launches: _Launches,
    layout: Layout,
    buffer: Tensor,
    tensors: Tensors,
    transforms: tuple[Any, ...],
    constants: tuple[Any, ...],
) -> None:
    moved = tuple(
        [x if extent else None for x, extent in zip(tensors, layout.extents, strict=True)]
    )
    units, strides = stride_words(moved, layout.widths)
    scales = buffer.view(torch.float32) if layout.scaled else None
    if layout.dtype == torch.float8_e4m3fn and not _casts_e4m3(buffer.device):
        buffer = buffer.view(torch.uint8)
    constants = units, *launches.constants, *constants
    pointers = buffer, scales, *moved, *[x for each in transforms if each for x in each[:-1]]
    form = form_of(constants, pointers)
    for tiles, blocks in launches.groups:
        arguments = buffer, scales, moved, strides, blocks, layout.batch, *transforms, *constants
        # A fused multiply-add would round unlike the twins.
        launch(kernel, tiles, arguments, form, buffer.device, enable_fp_fusion=False)


@functools.cache
def _casts_e4m3(device: torch.device) -> bool:
    """Whether one instruction does what otherwise takes the kernels a dozen on raw bytes."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def _launches(
    layout: Layout, add_q: bool, add_kv: bool, transformed: tuple[bool, ...] = (False,) * 3
) -> _Launches:
    """Worked out at a layout's first launch, so that the twins never pay for it."""
    launches = layout.launches.get((add_q, add_kv, transformed))
    if launches is not None:
        return launches
    widths = tuple(
        w if moves else 0 for w, moves in zip(layout.widths, layout.extents, strict=True)
    )
    # Odd widths move in narrow accesses, whose addresses would not fit a full tile's registers.
    share = 4 // math.gcd(4, *widths)
    vectors, columns = zip(*map(_tile_shape, widths, transformed, (share,) * 3), strict=True)
    unit = ALIGNMENT // layout.dtype.itemsize
    if not layout.scaled:
        unit = math.gcd(unit, *widths)

    groups = []
    for wave in _waves(layout, add_q, add_kv):
        for start in range(0, len(wave), BLOCKS_PER_LAUNCH):
            members = wave[start : start + BLOCKS_PER_LAUNCH]
            tiles, words = 0, []
            for block, offset in members:
                words += _block_words(block, tiles, offset // unit)
                for i, heads in enumerate((block.q_heads, block.kv_heads, block.kv_heads)):
                    count = len(block.rows) * layout.batch * len(heads) if widths[i] else 0
                    check_fits("count of a block's head vectors", count, ROW_BITS)
                    tiles += -(-count // vectors[i])
            # Spare slots start past the last tile, so no program reaches them.
            spare = [word(("tile count", tiles, TILE_BITS)), TAG, TAG]
            groups.append((tiles, tuple(words + spare * (BLOCKS_PER_LAUNCH - len(members)))))
    peak = SCALED_PEAK[layout.dtype] if layout.scaled else None
    launches = _Launches((widths, vectors, columns, unit, peak), groups)
    layout.launches[add_q, add_kv, transformed] = launches
    return launches


def _tile_shape(width: int, transformed: bool, share: int) -> tuple[int, int]:
    """Vectors and columns. A copy may walk along its vectors; a transform needs them whole."""
    columns = 1 << (width - 1).bit_length()
    columns = columns if transformed else min(columns, MAX_TILE_COLUMNS)
    elements = (TRANSFORM_TILE_ELEMENTS if transformed else TILE_ELEMENTS) // share
    return min(max(elements // columns, 1), MAX_TILE_VECTORS), columns


def _waves(layout: Layout, add_q: bool, add_kv: bool) -> list[list[tuple[Block, int]]]:
    """Non-empty blocks and their offsets, in groups within which no two add to one element.

    A block runs after every earlier one that it overlaps, so sums keep the twin's order.
    """
    add_q = add_q and layout.widths[0] > 0
    add_kv = add_kv and max(layout.widths[1:]) > 0

    def clash(a: Block, b: Block) -> bool:
        return _meet(a.rows, b.rows) and (
            (add_q and _meet(a.q_heads, b.q_heads)) or (add_kv and _meet(a.kv_heads, b.kv_heads))
        )

    waves: list[list[tuple[Block, int]]] = [[]]
    for block, offset, size in zip(layout.blocks, layout.offsets, layout.sizes, strict=True):
        if size == 0:
            continue
        wave = len(waves) if add_q or add_kv else 0
        while wave and not any(clash(block, other) for other, _ in waves[wave - 1]):
            wave -= 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append((block, offset))
    return waves


def _meet(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def _block_words(block: Block, first_tile: int, offset: int) -> list[int]:
    def fields(name: str, span: range, bits: int) -> list[tuple[str, int, int]]:
        return [
            (f"first {name}", span.start if span else 0, bits),
            (f"{name} count", len(span), bits),
        ]

    return [
        word(("tile count", first_tile, TILE_BITS), ("buffer offset", offset, OFFSET_BITS)),
        word(*fields("row", block.rows, ROW_BITS)),
        word(*fields("head", block.q_heads, HEAD_BITS), *fields("head", block.kv_heads, HEAD_BITS)),
    ]
