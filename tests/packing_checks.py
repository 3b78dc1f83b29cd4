"""Checks of pack and unpack on a device, run for the twins, the interpreter and CUDA alike."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from properties import chance, one_of
from seqweave_ops.layout import FLOAT_DTYPES, Block, Layout
from seqweave_ops.packing import pack, pack_torch, unpack, unpack_torch
from values import expect

FP8 = torch.float8_e4m3fn
# Half a step of the wire's grid, relative to a vector's largest magnitude.
WIRE_ERROR = {FP8: 2.0**-5, torch.float16: 2.0**-12}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(actual, expected):
    """Equal bit for bit, except that any NaN equals any other."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integer = INTEGERS[actual.dtype.itemsize]
    both_nan = actual.float().isnan() & expected.float().isnan()
    wrong = (actual.view(integer) != expected.view(integer)) & ~both_nan
    expect(not wrong.any(), f"{actual[wrong][:5]} should be {expected[wrong][:5]}")


def assert_twin_format(layout, buffer, tensors):
    twin = torch.empty(layout.numel, dtype=layout.dtype)
    pack_torch(layout, twin, tensors)
    for piece in layout.pieces:
        assert_same_bits(piece.data.of(buffer), piece.data.of(twin))
        if piece.scales is not None:
            assert_same_bits(*(piece.scales.of(b.view(torch.float32)) for b in (buffer, twin)))


def assert_scaled_format(layout, buffer, tensors):
    """Reads the buffer as layout.py describes it, with none of the offsets that the twins share."""
    rest, peak = buffer.view(torch.uint8), {FP8: 256, torch.float16: 32768}[layout.dtype]

    def take(dtype, parts):
        nonlocal rest
        widths = [part.shape[2:].numel() for part in parts]
        nbytes = sum(part.numel() for part in parts) * dtype.itemsize
        flat, rest = rest[:nbytes].view(dtype), rest[nbytes + -nbytes % 16 :]
        columns = flat.double().view(-1, sum(widths)).split(widths, 1)
        return [x.reshape(part.shape) for x, part in zip(columns, parts, strict=True)]

    for block in layout.blocks:
        chosen = selections(block, layout.widths)
        if sent := [tensors[i][index].transpose(0, 1).double() for i, index in chosen]:
            largest = [x.abs().amax(-1, keepdim=True) for x in sent]
            read = take(layout.dtype, sent), take(torch.float32, largest)
            for x, top, data, scale in zip(sent, largest, *read, strict=True):
                error = (data * scale / peak - x).abs()
                expect((error <= 1.01 * WIRE_ERROR[layout.dtype] * top).all())
    expect(not len(rest))


class Arrangement(NamedTuple):
    """How a tensor lies in memory, with unused memory around it."""

    shape: tuple
    dtype: torch.dtype
    order: list
    steps: list
    margins: list
    expanded: int | None

    def filled(self):
        shape, dtype, order, steps, margins, expanded = self
        whole = torch.randn([shape[d] * steps[d] + margins[d] for d in order]).to(dtype)
        whole = whole.permute([order.index(d) for d in range(4)])
        tensor = whole[tuple(slice(m, None, s) for m, s in zip(margins, steps, strict=True))]
        return tensor if expanded is None else tensor.narrow(expanded, 0, 1).expand(shape)


@st.composite
def arrangements(draw, shape, readonly):
    return Arrangement(
        shape,
        draw(one_of(*FLOAT_DTYPES)),
        draw(st.permutations(range(4))) if draw(chance(40)) else [0, 1, 2, 3],
        [draw(one_of(1, 1, 1, 2)) for _ in shape],
        [draw(one_of(0, 0, 1, 8)) for _ in shape],
        draw(st.integers(0, 3)) if readonly and draw(chance(20)) else None,
    )


def whole_storage(tensor):
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def copies(tensors, device):
    """Copies with the same strides, offsets and surroundings."""
    return tuple(
        t
        if t is None
        else whole_storage(t)
        .to(device, copy=True)
        .as_strided(t.shape, t.stride(), t.storage_offset())
        for t in tensors
    )


def selections(block, widths):
    rows = slice(block.rows.start, block.rows.stop)
    for i, heads in enumerate((block.q_heads, block.kv_heads, block.kv_heads)):
        if widths[i] and heads and block.rows:
            yield i, (slice(None), rows, slice(heads.start, heads.stop))


class Case(NamedTuple):
    """It holds no tensors, so that another process builds the same ones, surroundings and all."""

    layout: tuple  # a Layout's arguments
    sources: tuple
    targets: tuple
    add: tuple
    seed: int

    def build(self):
        """A layout, tensors to pack, tensors to unpack into, and which of those to add to."""
        torch.manual_seed(self.seed)
        tensors = (tuple(x and x.filled() for x in xs) for xs in (self.sources, self.targets))
        return Layout(*self.layout), *tensors, self.add


@st.composite
def messages(draw, scaled_wire=None):
    batch, rows = draw(st.integers(1, 3)), draw(st.integers(1, 24))
    heads = [draw(st.integers(1, 6)) for _ in "qk"]
    widths = tuple(draw(one_of(1, 0, 3, 8, 16, 20, 64, 80)) for _ in "qkv")

    def span(length):
        start = draw(st.integers(0, length - 1))
        return range(start, start if draw(chance(10)) else draw(st.integers(start + 1, length)))

    blocks = [Block(span(rows), *map(span, heads)) for _ in range(draw(one_of(1, 2, 3, 5, 11)))]
    shapes = [(batch, rows, heads[min(i, 1)], widths[i]) for i in range(3)]
    uses = [torch.zeros(shape[:3]) for shape in shapes]
    for block in blocks:
        for i, index in selections(block, widths):
            uses[i][index] += 1
    sources, targets = (
        tuple(
            draw(arrangements(shape, readonly)) if used.any() else None
            for shape, used in zip(shapes, uses, strict=True)
        )
        for readonly in (True, False)
    )
    add = tuple(bool(used.max() > 1) or draw(chance(30)) for used in uses)
    layout = blocks, batch, widths, scaled_wire or draw(one_of(*FLOAT_DTYPES)), bool(scaled_wire)
    return Case(layout, sources, targets, add, draw(st.integers(0, 99)))


def assert_same_storage(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        if a is not None:
            assert_same_bits(whole_storage(a), whole_storage(b))


def layout_matches_indexing(device, case):
    layout, sources, targets, add = case.build()
    expected_buffer, expected = [torch.empty(0, dtype=layout.dtype)], copies(targets, "cpu")
    for block, size in zip(layout.blocks, layout.sizes, strict=True):
        parts = []
        for i, index in selections(block, layout.widths):
            sent = sources[i][index].to(layout.dtype)
            parts.append(sent.transpose(0, 1).flatten(2))
            expected[i][index] = expected[i][index] + sent if add[i] else sent
        assert size == sum(part.numel() for part in parts)
        if parts:
            expected_buffer.append(torch.cat(parts, 2).flatten())

    inputs, outputs = copies(sources, device), copies(targets, device)
    buffer = pack(layout, inputs, device=torch.device(device))
    unpack(layout, buffer, outputs, add)
    assert_same_bits(buffer, torch.cat(expected_buffer))
    assert_same_storage(outputs, expected)
    assert_same_storage(inputs, sources)


def scaled_layout_matches_twins(device, case):
    layout, sources, targets, add = case.build()
    buffer = pack(layout, copies(sources, device), device=torch.device(device))
    assert_twin_format(layout, buffer, sources)
    assert_scaled_format(layout, buffer.cpu(), sources)
    outputs = copies(targets, device)
    unpack(layout, buffer, outputs, add)
    unpack_torch(layout, buffer.cpu(), targets, add)
    assert_same_storage(outputs, targets)


def round_trip(device, tensor, wire, scaled=False):
    """A [B, s, heads, width] tensor's buffer, which must be the twin's, and what unpacks of it."""
    batch, rows, heads, width = tensor.shape
    layout = Layout(
        [Block(range(rows), range(heads), range(0))], batch, (width, 0, 0), wire, scaled
    )
    buffer = pack(layout, (tensor.to(device), None, None))
    assert_twin_format(layout, buffer, (tensor, None, None))
    result = torch.empty_like(tensor, device=device)
    unpack(layout, buffer, (result, None, None))
    return buffer.cpu(), result.cpu()


def every_16_bit_pattern():
    return torch.arange(1 << 16).to(torch.int16).view(1, -1, 1, 128)


def copies_keep_every_bit(device, dtype):
    tensor = every_16_bit_pattern().view(dtype)
    _, result = round_trip(device, tensor, dtype)
    assert_same_bits(result.view(torch.int16), every_16_bit_pattern())


def casts_round_as_torch_does(device, wire):
    """Every bf16 value, and the ties and near ties of both 16-bit formats that follow it."""
    torch.manual_seed(0)
    low = torch.tensor([0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    high = every_16_bit_pattern().int() << 16
    tensor = (high | low[torch.randint(len(low), high.shape)]).view(torch.float32)
    _, result = round_trip(device, tensor, wire)
    assert_same_bits(result, tensor.to(wire).float())


def fp8_rounds_as_torch_does(device):
    """Each e4m3 value up to 256, each tie between two, and the fp32 values next to the ties."""
    grid = torch.arange(0x79, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    tensor = torch.cat([values, -values]).view(1, 1, 1, -1)
    buffer, result = round_trip(device, tensor, FP8, scaled=True)
    assert_same_bits(buffer[: tensor.numel()], tensor.flatten().to(FP8))
    assert_same_bits(result, tensor.to(FP8).float())


def scaling_keeps_each_vector_apart(device, wire):
    torch.manual_seed(0)
    limits = torch.finfo(torch.float32)
    peaks = [0, limits.tiny, 1e-30, 1e-8, 1, 7e4, 1e30, limits.max, 1, 1, 1]
    tensor = torch.randn(2, 2, len(peaks), 20)
    tensor = tensor / tensor.abs().amax(-1, keepdim=True) * torch.tensor(peaks)[:, None]
    tensor[:, :, -3:, 7] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    _, result = round_trip(device, tensor, wire, scaled=True)
    error = (result.double() - tensor.double()).abs().amax(-1)
    expect((error <= 1.01 * WIRE_ERROR[wire] * torch.tensor(peaks).double())[:, :, :-3].all())
    expect(result[:, :, -3:].isnan().all())


def scaling_returns_the_largest_value(device, dtype):
    tensor = torch.full((1, 1, 1, 4), torch.finfo(dtype).max, dtype=dtype)
    assert_same_bits(round_trip(device, tensor, FP8, scaled=True)[1], tensor)


def heads_may_be_wider_than_a_tile(device, scaled):
    torch.manual_seed(0)
    tensor = torch.randn(1, 3, 2, 2500).half()
    tensor[0, 1, 1, -1] = 50
    _, result = round_trip(device, tensor, torch.float16, scaled)
    torch.testing.assert_close(result, tensor, rtol=2.0**-10 * scaled, atol=1e-7 * scaled)


def offsets_pass_32_bits(device, dim):
    """Three entries 2^30 elements apart. Only their own pages are ever touched."""
    shape, strides = [1, 1, 1, 8], [8, 8, 8, 1]
    shape[dim], strides[dim] = 3, 1 << 30
    tensor = torch.empty_strided(shape, strides, dtype=torch.float16, device=device)
    values = torch.arange(1, 1 + tensor.numel(), dtype=torch.float16).view(shape)
    tensor.copy_(values)
    block = Block(range(shape[1]), range(shape[2]), range(0))
    layout = Layout([block], shape[0], (shape[3], 0, 0), torch.float16)
    buffer = pack(layout, (tensor, None, None))
    assert_same_bits(buffer, values.flatten())
    unpack(layout, buffer, (tensor, None, None), (True, False, False))
    assert_same_bits(tensor.contiguous(), 2 * values)


def overlaps_add_in_block_order(device):
    """Only in this order does the 1 survive: beside 2^24, fp32 rounds it away."""
    rows = [range(2), range(1, 3), range(2, 4)]
    blocks = [Block(span, range(0), range(1)) for span in [range(1), *rows, range(2, 3)]]
    layout = Layout(blocks, 1, (0, 1, 0), torch.float32)
    buffer = torch.tensor([1, 2, 3, 4, 2.0**24, -(2.0**24), 5, 1], device=device)
    total = torch.zeros(1, 4, 1, 1, device=device)
    unpack(layout, buffer, (None, total, None), (False, True, False))
    assert_same_bits(total.flatten(), torch.tensor([3.0, 7, 1, 5]))


def a_buffer_may_be_a_slice(device, wire):
    """Blocks are self-contained, so a rank can unpack any one that it is sent."""
    torch.manual_seed(0)
    tensors = tuple(torch.randn(1, 3, 2, 5, device=device) for _ in "qkv")
    blocks = [Block(range(3), range(i, i + 1), range(i, i + 1)) for i in range(2)]
    both, last = (Layout(b, 1, (5, 5, 5), wire, wire == FP8) for b in (blocks, blocks[1:]))
    buffer = pack(both, tensors)
    whole, part = (tuple(torch.zeros_like(t) for t in tensors) for _ in range(2))
    unpack(both, buffer, whole)
    unpack(last, buffer[both.sizes[0] :], part)
    for a, b in zip(whole, part, strict=True):
        assert torch.equal(a[:, :, 1], b[:, :, 1])
        expect(b[:, :, 1].any())
        expect(not b[:, :, 0].any())
