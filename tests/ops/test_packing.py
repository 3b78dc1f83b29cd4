"""pack and unpack, through the torch twins, the extension, Triton's interpreter and its kernels."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import packing_checks as checks
from packing_checks import FP8
from properties import for_all
from seqweave_ops import backend
from seqweave_ops.backend import use_triton
from seqweave_ops.layout import FLOAT_DTYPES, Block, Layout, regions_of, views
from seqweave_ops.packing import _waves, pack, unpack

ONE_BLOCK = [Block(range(1, 3), range(2), range(1))]


def start_interpreter():
    os.environ.update(TRITON_INTERPRET="1", SEQWEAVE_BACKEND="auto")
    assert "triton" not in sys.modules
    assert use_triton(torch.device("cpu"))


@pytest.fixture(
    scope="module",
    params=["python", "native", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)],
)
def run(request):
    """Runs a check on one implementation."""
    if request.param == "interpreter":
        pytest.importorskip("triton")
        # Triton reads TRITON_INTERPRET as it is imported, so it gets a process of its own.
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), start_interpreter
        ) as pool:
            yield lambda check, *args: pool.submit(check, "cpu", *args).result(timeout=120)
    elif request.param == "cuda":
        assert use_triton(torch.device("cuda"))
        yield lambda check, *args: check("cuda", *args)
    else:
        yield partial(on_the_cpu, request.param)


def on_the_cpu(name, check, *args):
    """The extension takes every message here, however large."""
    with backend.use(name), mock.patch("seqweave_ops.layout.FEW_ELEMENTS", 2**40):
        assert (backend.cpu_kernels() is None) == (name == "python")
        check("cpu", *args)


CASES = [
    *((checks.copies_keep_every_bit, dtype) for dtype in FLOAT_DTYPES),
    *((checks.casts_round_as_torch_does, wire) for wire in (torch.float16, torch.bfloat16)),
    (checks.fp8_rounds_as_torch_does,),
    *((checks.scaling_keeps_each_vector_apart, wire) for wire in (FP8, torch.float16)),
    *((checks.scaling_returns_the_largest_value, dtype) for dtype in FLOAT_DTYPES[:2]),
    *((checks.heads_may_be_wider_than_a_tile, scaled) for scaled in (False, True)),
    *((checks.offsets_pass_32_bits, dim) for dim in range(4)),
    (checks.overlaps_add_in_block_order,),
    *((checks.a_buffer_may_be_a_slice, wire) for wire in (FP8, torch.bfloat16)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda c: "-".join([c[0].__name__, *map(str, c[1:])]))
def test_packing(run, case):
    run(*case)


def test_any_layout_matches_indexing(run):
    for_all(checks.messages(), 20, partial(run, checks.layout_matches_indexing))


@pytest.mark.parametrize("wire", [FP8, torch.float16], ids=str)
def test_any_scaled_layout_matches_the_twins(run, wire):
    for_all(checks.messages(wire), 5, partial(run, checks.scaled_layout_matches_twins), seed=wire)


@pytest.mark.gpu
def test_fp8_without_the_hardware_cast(monkeypatch):
    monkeypatch.setattr("seqweave_ops.packing._casts_e4m3", lambda _: False)
    checks.fp8_rounds_as_torch_does("cuda")
    for_all(checks.messages(FP8), 2, partial(checks.scaled_layout_matches_twins, "cuda"))


def test_no_wave_adds_to_an_element_twice():
    """The interpreter runs programs one at a time, so it would never show a race."""
    for_all(checks.messages(), 20, waves_are_disjoint)


def waves_are_disjoint(case):
    layout, _, targets, add = case.build()
    for wave in _waves(layout, add[0], add[1] or add[2]):
        uses = [None if t is None else torch.zeros(t.shape[:3]) for t in targets]
        for block, _ in wave:
            for i, index in checks.selections(block, layout.widths):
                uses[i][index] += 1
        assert all(count.max() <= 1 for count in uses if count is not None)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_layout_first_seen_during_capture():
    tensors = torch.randn(2, 33, 3, 4, 64, device="cuda").unbind(2)
    results = tuple(torch.zeros_like(tensor) for tensor in tensors)

    def round_trip(*rows):
        layout = Layout([Block(r, range(4), range(4)) for r in rows], 2, (64,) * 3, torch.float32)
        unpack(layout, pack(layout, tensors), results)

    round_trip(range(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        round_trip(range(16), range(16, 33))
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert all(map(torch.equal, results, tensors))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_launch_on_the_tensors_device():
    with torch.cuda.device(0):
        for_all(checks.messages(), 2, partial(checks.layout_matches_indexing, "cuda:1"))
        assert torch.cuda.current_device() == 0


def test_blocks_of_consecutive_rows_join_into_views():
    widths = 4, 4, 6
    tensors = tuple(torch.randn(2, 7, h, w) for h, w in zip((6, 2, 2), widths, strict=True))
    blocks = [Block(rows, range(3, 6), range(1, 2)) for rows in (range(3), range(0), range(3, 7))]
    buffer = pack(Layout(blocks, 2, widths, torch.float32), tensors)
    buffer = torch.cat([torch.zeros(5), buffer])[5:]
    for view, tensor, head in zip(
        views(buffer, regions_of(7, 2, 3, 1, widths, 0)[1]), tensors, (3, 1, 1), strict=True
    ):
        assert torch.equal(view, tensor[:, :, head:])
        assert view.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr()


def test_views_of_absent_and_empty_tensors():
    assert views(torch.empty(8), regions_of(2, 1, 1, 0, (4, 4, 4), 0)[1])[1:] == (None, None)
    q, k, v = views(torch.empty(0), regions_of(0, 2, 3, 1, (0, 4, 5), 0)[1])
    assert (q, k.shape, v.shape) == (None, (2, 0, 1, 4), (2, 0, 1, 5))


@pytest.mark.parametrize(("dtype", "size"), [(FP8, 32 + 32), (torch.float16, (48 + 32) // 2)])
def test_scaled_blocks_are_padded_to_16_bytes(dtype, size):
    """18 values and 6 scales, wherever the block lies."""
    blocks = [
        *ONE_BLOCK,
        Block(range(0), range(2), range(1)),
        Block(range(2), range(5, 7), range(1)),
    ]
    assert Layout(blocks, 1, (3, 3, 0), dtype, scaled=True).sizes == (size, 0, size)


@pytest.mark.parametrize("inference", [False, True])
def test_small_pieces_take_no_operator_each(inference):
    layout = Layout(ONE_BLOCK, 1, (4, 4, 4), torch.float32)
    with backend.use("native"), torch.inference_mode(inference):
        tensors = torch.randn(3, 1, 3, 2, 4).unbind()
        with torch.profiler.profile() as profiled:
            unpack(layout, pack(layout, tensors), tensors)
    assert not [event.name for event in profiled.events() if event.name.startswith("aten::")]


def test_memory_that_does_not_hold_the_values_is_left_to_the_twins():
    layout = Layout(ONE_BLOCK, 1, (4, 0, 0), torch.float32)
    negated = torch.randn(1, 3, 2, 4, dtype=torch.complex64).conj().imag
    with backend.use("native"):
        assert torch.equal(pack(layout, (negated, None, None)), negated[0, 1:].flatten())


def test_nothing_is_recorded_for_autograd():
    layout = Layout(ONE_BLOCK, 1, (4, 0, 0), torch.float32)
    assert not pack(layout, (torch.ones(1, 3, 2, 4, requires_grad=True), None, None)).requires_grad


def test_an_empty_message_still_needs_a_device():
    layout = Layout([], 1, (4, 4, 4), torch.float32)
    assert pack(layout, (torch.empty(1, 0, 2, 4, device="meta"), None, None)).is_meta
    assert pack(layout, (None, None, None), device=torch.device("meta")).is_meta
    with pytest.raises(ValueError, match="device="):
        pack(layout, (None, None, None))


@pytest.mark.parametrize(
    ("blocks", "batch", "dtype", "scaled", "message"),
    [
        (ONE_BLOCK, 1, FP8, False, "scaled=False"),
        (ONE_BLOCK, 1, torch.bfloat16, True, "scaled=True"),
        (ONE_BLOCK, -1, torch.float32, False, "negative"),
        ([Block(range(0, 4, 2), range(1), range(1))], 1, torch.float32, False, "step 1"),
        ([Block(range(1), range(-1, 1), range(1))], 1, torch.float32, False, "negative"),
    ],
)
def test_bad_layouts_are_refused(blocks, batch, dtype, scaled, message):
    with pytest.raises(ValueError, match=message):
        Layout(blocks, batch, (4, 4, 4), dtype, scaled)


@pytest.mark.parametrize(
    "q",
    [
        None,
        *(
            torch.empty(s)
            for s in [(2, 3, 2, 4), (1, 2, 2, 4), (1, 3, 1, 4), (1, 3, 2, 5), (3, 2, 4)]
        ),
        torch.empty(1, 3, 2, 4, dtype=torch.int32),
        torch.empty(1, 3, 2, 4, device="meta"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(q):
    layout = Layout(ONE_BLOCK, 1, (4, 0, 0), torch.float32)
    with pytest.raises(ValueError, match=r"^q "):
        pack(layout, (q, None, None), device=torch.device("cpu"))
    with pytest.raises(ValueError, match=r"^q "):
        unpack(layout, torch.empty(16), (q, None, None))


@pytest.mark.parametrize("buffer", [torch.empty(15), torch.empty(16).half(), torch.empty(32)[::2]])
def test_buffers_that_do_not_fit_are_refused(buffer):
    layout = Layout(ONE_BLOCK, 1, (4, 0, 0), torch.float32)
    with pytest.raises(ValueError, match="the buffer must be"):
        unpack(layout, buffer, (torch.empty(1, 3, 2, 4), None, None))
