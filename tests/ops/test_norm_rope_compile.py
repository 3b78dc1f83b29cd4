"""What the norm and rotation kernels compile to, and when they compile again. No GPU is needed."""

import pytest
import torch

pytest.importorskip("triton")

from seqweave_ops.layout import Block, Layout
from seqweave_ops.norm_rope import Transform, arithmetic_dtype, backward_triton, statistics_triton
from seqweave_ops.packing import pack_triton
from triton_targets import TARGETS, access_bits, record_launches, spills

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Heads, width, the norm, rotating pairs, and whether they are interleaved.
FORMS = {
    "Wan 14B": (40, 128, "across", 64, True),
    "Llama": (8, 128, None, 64, False),
    "partial half-split": (6, 80, "head", 16, False),
    "Flux": (24, 128, "head", 64, True),
    "OLMo": (40, 128, "across", 64, False),
    "partial interleaved": (12, 96, "across", 24, True),
    "norm alone": (30, 64, "head", 0, True),
}
# Every kernel and branch goes to every target; other mixes of those branches go to one.
BUILDS = [(name, target) for name in list(FORMS)[:3] for target in TARGETS]
BUILDS += [(name, "sm_90") for name in list(FORMS)[3:]]


def launches(heads, width, norm, pairs, interleaved, batch=2, rows=77, dtype=BF16, wire=BF16):
    """Each kernel's one launch, by name. Nothing runs, so meta tensors will do."""
    with torch.device("meta"):
        qkv = torch.empty(batch, rows, 3, heads, width, dtype=dtype).unbind(2)
        x, wide = qkv[0], arithmetic_dtype(qkv[0])
        weight = norm and torch.empty(width * (heads if norm == "across" else 1), dtype=dtype)
        table = torch.empty(batch, rows, pairs, dtype=wide) if pairs else None
        transform, found = Transform(weight, 1e-6, table, table, interleaved), {}
        grad = torch.empty(x.shape, dtype=dtype)
        (found["backward"],) = record_launches(
            backward_triton, transform, grad, x if norm else None, grad, True
        )
        if norm == "across":
            transform = transform._replace(inverse_rms=torch.empty(rows, batch, dtype=wide))
            (found["statistics"],) = record_launches(
                statistics_triton, x, 1e-6, transform.inverse_rms
            )
        spans = range(heads // 2), range(heads // 2, heads)
        blocks = [Block(range(rows // 3, rows), span, span) for span in spans]
        layout = Layout(blocks, batch, (width,) * 3, wire, wire == FP8)
        buffer = torch.empty(layout.numel, dtype=wire)
        (found["pack"],) = record_launches(
            pack_triton, layout, buffer, qkv, (transform, transform, None)
        )
    return found


@pytest.mark.parametrize(("name", "target"), BUILDS)
def test_aligned_input_moves_128_bits_at_a_time_without_spills(monkeypatch, name, target):
    monkeypatch.setattr(torch.version, "hip", "7" if target.startswith("gfx") else None)
    norm = FORMS[name][2]
    # One fp32 for each token, or a program's one row of the gradient of a [D] weight.
    scalars = {
        ("statistics", "st"): {32},
        ("pack", "ld"): {32, 128} if norm == "across" else {128},
        ("backward", "st"): {32, 128} if norm == "head" else {128},
    }
    for kernel, launch in launches(*FORMS[name]).items():
        compiled = launch.compile(target)
        assert spills(compiled) == 0, kernel
        if target.startswith("sm_"):
            assert "atom." not in compiled.asm["ptx"] and "red.global" not in compiled.asm["ptx"]
            for operation in "ld", "st":
                expected = scalars.get((kernel, operation), {128})
                assert set(access_bits(compiled, operation)) == expected, (kernel, operation)


@pytest.mark.parametrize(
    ("form", "dtype", "wire"),
    [
        (FORMS["Flux"], BF16, FP8),
        (FORMS["Wan 14B"], torch.float32, BF16),
        ((3, 7, "across", 3, False), torch.float64, torch.float64),
        ((2, 256, "head", 128, False), torch.float16, torch.float16),
    ],
)
def test_other_dtypes_and_widths_compile_without_spills(form, dtype, wire):
    for kernel, launch in launches(*form, dtype=dtype, wire=wire).items():
        assert spills(launch.compile("sm_80")) == 0, kernel


@pytest.mark.parametrize("name", FORMS)
def test_new_lengths_reuse_the_kernels(name):
    sizes = (1, 1), (1, 16), (2, 17), (16, 4096), (2, 1 << 19)
    found = [launches(*FORMS[name], batch, rows) for batch, rows in sizes]
    assert len({launch.cache_key() for each in found for launch in each.values()}) == len(found[0])
