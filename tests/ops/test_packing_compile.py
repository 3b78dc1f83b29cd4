"""What the pack kernels compile to, and when they compile again. No GPU is needed."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from seqweave_ops import launcher
from seqweave_ops.layout import Block, Layout
from seqweave_ops.norm_rope import Transform
from seqweave_ops.packing import pack_triton, unpack_triton
from triton_targets import TARGETS, access_bits, record_launches, spills

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
NO_ADD, ADD_KV = (False, False, False), (False, True, True)


def launches(layout, tensors, add=NO_ADD):
    """The launches of a pack and of an unpack. Nothing runs, so meta tensors will do."""
    buffer = torch.empty(layout.numel, dtype=layout.dtype, device="meta")
    return (
        record_launches(pack_triton, layout, buffer, tensors),
        record_launches(unpack_triton, layout, buffer, tensors, add),
    )


def fused_qkv(batch, rows, heads, width, dtype=BF16):
    return torch.empty(batch, rows, 3, heads, width, dtype=dtype, device="meta").unbind(2)


def by_heads(rows, count, heads=1, first=0):
    spans = [range(first + i * heads, first + (i + 1) * heads) for i in range(count)]
    return [Block(rows, span, span) for span in spans]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("width", "dtype", "wire", "add"),
    [(128, BF16, BF16, NO_ADD), (80, torch.float32, BF16, ADD_KV), (128, BF16, FP8, ADD_KV)],
    ids=["copy", "convert", "fp8"],
)
def test_aligned_input_moves_128_bits_at_a_time_without_spills(
    monkeypatch, target, width, dtype, wire, add
):
    monkeypatch.setattr("seqweave_ops.packing._casts_e4m3", lambda _: target in ("sm_90", "sm_100"))
    layout = Layout(by_heads(range(77), 4, 3), 2, (width,) * 3, wire, wire == FP8)
    (packing,), (unpacking,) = launches(layout, fused_qkv(2, 77, 12, width, dtype), add)
    for launch, scale_access in (packing, "st"), (unpacking, "ld"):
        compiled = launch.compile(target)
        assert spills(compiled) == 0
        if target.startswith("sm_"):
            for operation in "ld", "st":
                scale_bits = {32} if layout.scaled and operation == scale_access else set()
                assert set(access_bits(compiled, operation)) == {128} | scale_bits


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_unaligned_input_compiles_without_spills(target):
    wide = torch.empty(1, 2, 1500, 9, dtype=torch.float64, device="meta").permute(0, 3, 1, 2)
    layout = Layout(by_heads(range(9), 2), 1, (1500, 3, 0), torch.float16, scaled=True)
    for (launch,) in launches(layout, (wide, fused_qkv(1, 9, 2, 3)[1], None), ADD_KV):
        compiled = launch.compile(target)
        assert spills(compiled) == 0
        if target == "sm_90":
            assert max(access_bits(compiled, "ld")) < 128


@pytest.mark.parametrize("widths", [(96, 256, 1), (128, 128, 128)])
def test_transposed_input_packs_without_spills(widths):
    tensors = tuple(torch.empty(1, 2, w, 9, device="meta").permute(0, 3, 1, 2) for w in widths)
    (launch,), _ = launches(Layout(by_heads(range(9), 2), 1, widths, BF16), tensors)
    assert spills(launch.compile("sm_80")) == 0


@pytest.mark.parametrize("width", [3, 72, 128])
def test_new_lengths_offsets_and_block_counts_reuse_the_kernels(width):
    """On NVIDIA. For AMD, Triton itself also tells storage past 2 GiB from smaller."""
    keys = set()
    for batch, rows, first, count, heads in [
        (1, 1, 0, 1, 1),
        (1, 16, 1, 2, 16),
        (2, 17, 16, 8, 3),
        (16, 4096, 3, 11, 2),
        (2, 1 << 20, 0, 3, 5),  # strides and offsets past 2^31
    ]:
        blocks = by_heads(range(first, first + rows), count, heads, first)
        layout = Layout(blocks, batch, (width,) * 3, BF16)
        shape = batch, first + rows, first + count * heads, width
        tensors = (torch.empty(shape, dtype=BF16, device="meta"),) * 3
        packing, unpacking = launches(layout, tensors)
        keys |= {launch.cache_key() for launch in packing + unpacking}
    assert len(keys) == 2


def test_launches_of_one_form_are_one_kernel_to_triton(monkeypatch):
    forms, keys = [], {}

    def noting(kernel, programs, arguments, form, *more, **options):
        forms.append(form)
        launcher.launch(kernel, programs, arguments, form, *more, **options)

    monkeypatch.setattr("seqweave_ops.packing.launch", noting)
    choices = (1, 16), (0, 1), (BF16, torch.float32), (1, 2), (None, 0, 1)
    for rows, skip, dtype, step, weight_skip in itertools.product(*choices):
        x = torch.empty(rows * 32 * step + skip, dtype=dtype)[skip::step].view(1, rows, 2, 16)
        layout, transform = Layout(by_heads(range(rows), 2, 1), 1, (16,) * 3, BF16), None
        if weight_skip is not None:
            transform = Transform(torch.empty(17)[weight_skip:][:16], 1e-6, None, None, False)
        arguments = layout, torch.empty(layout.numel, dtype=BF16), (x,) * 3, (transform, None, None)
        (launch,) = record_launches(pack_triton, *arguments)
        assert keys.setdefault(forms.pop(), launch.cache_key()) == launch.cache_key()
    assert len(keys) == 24


@pytest.mark.parametrize(("blocks", "expected"), [(1, 1), (8, 1), (9, 2), (17, 3)])
def test_one_launch_serves_eight_blocks(blocks, expected):
    empty = [Block(range(0), range(1), range(1))] * 5
    layout = Layout(empty + by_heads(range(4), blocks), 1, (8, 8, 8), BF16)
    packing, unpacking = launches(layout, fused_qkv(1, 4, blocks, 8), (True, True, True))
    assert len(packing) == len(unpacking) == expected


def test_only_blocks_that_add_to_one_element_launch_apart():
    blocks = [Block(range(4), range(i, i + 1), range(i // 3, i // 3 + 1)) for i in range(6)]
    layout = Layout(blocks, 1, (8, 8, 8), BF16)
    tensors = fused_qkv(1, 4, 6, 8)
    assert [len(group) for group in launches(layout, tensors, ADD_KV)] == [1, 3]
    assert len(launches(layout, tensors, (True, False, False))[1]) == 1


@pytest.mark.parametrize(
    ("blocks", "width", "what"),
    [
        (by_heads(range(1 << 30, (1 << 30) + 1), 1), 1, "first row"),
        (by_heads(range(1 << 30), 1), 1, "row count"),
        (by_heads(range(1), 1, first=1 << 15), 1, "first head"),
        (by_heads(range(1), 1, heads=1 << 15), 1, "head count"),
        (by_heads(range(1 << 20), 1, heads=1 << 10), 1, "head vectors"),
        (by_heads(range(1 << 29), 1), 128, "tile count"),
        (by_heads(range(1 << 15), 2), (1 << 20) + 1, "buffer offset"),
    ],
)
def test_sizes_past_a_field_are_refused(blocks, width, what):
    layout = Layout(blocks, 1, (width,) * 3, BF16)
    with pytest.raises(ValueError, match=f"too large for the pack kernels.*{what}"):
        launches(layout, fused_qkv(1, *layout.extents[0], width))
