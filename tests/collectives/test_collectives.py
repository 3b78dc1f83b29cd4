"""Each collective equals the whole-tensor operation, in value and in two derivatives."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh

import seqweave as sw
from collective_cases import (
    MODES,
    REDUCTIONS,
    Case,
    Spy,
    assert_matches,
    calls,
    for_all_collectives,
    run_on_rank,
)
from properties import for_all
from seqweave.collectives import moves, reductions
from seqweave_ops import backend

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.complex64),
]


@pytest.mark.parametrize("transport", ["native", "python", "late"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_cases(ranks, size, transport):
    def matches(cases):
        assert_matches(cases, ranks(size).run(run_on_rank, cases, backend=transport))

    for_all_collectives(size, 8, matches, (size, transport))


def test_no_process_group():
    for_all_collectives(
        1, 8, lambda cases: assert_matches(cases, [run_on_rank(None, cases)]), "alone"
    )
    x = torch.ones(3)
    sw.all_reduce(x, None).zero_()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.gpu
def test_random_cases_on_nccl(cuda_ranks):
    def matches(cases):
        assert_matches(cases, cuda_ranks(2).run(run_on_rank, cases, None, True, "cuda"))

    for_all_collectives(2, 20, matches, "nccl")


def on_other_branches(group, cases):
    """NCCL's reduce-scatter, and the two-step form of large maxima and products."""
    real = backend.transport()
    spy = Spy(real)
    spy.reduce_scatter = mock.Mock(side_effect=lambda *args: real.reduce_scatter(*args, True))
    with backend.use(backend.setting(), spy), mock.patch.object(reductions, "_GATHERED_BYTES", 0):
        results = run_on_rank(group, cases)
    assert spy.reduce_scatter.called and any(call[0] == "all_to_all" for call in spy.calls)
    return results


def test_the_branches_that_small_gloo_cases_skip(ranks):
    cases = [Case("reduce_scatter", [(3, 6)] * 3, (dim,)) for dim in (0, 1)]
    cases += [Case("all_gather", [(2, 2)] * 3, (1,))]
    cases += [
        Case("all_reduce", [shape] * 3, options={"op": op})
        for op in REDUCTIONS
        for shape in [(), (2, 7)]
    ]
    assert_matches(cases, ranks(3).run(on_other_branches, cases, backend="mixed"))


def gathered_by_broadcasts(group, cases):
    spy = Spy(backend.transport())
    with backend.use(backend.setting(), spy), mock.patch.object(moves, "_BROADCAST_BYTES", 0):
        results = run_on_rank(group, cases)
    return results, {call[0] for call in spy.calls}


@pytest.mark.parametrize("transport", ["mixed", "late"])
def test_large_gathers_on_the_cpu(ranks, transport):
    def transfers(case):
        by_rank = ranks(3).run(gathered_by_broadcasts, [case], backend=transport)
        assert_matches([case], [results for results, _ in by_rank])
        return [names for _, names in by_rank]

    for names in zip(*for_all(calls("all_gather", 3), 10, transfers, transport), strict=True):
        assert set().union(*names) & {"broadcast", "all_gather"} == {"broadcast"}


def in_subgroups(group, cases):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "dp"))["sp"]  # {0, 2} and {1, 3}
    return run_on_rank(mesh.get_group(), cases, lambda case: lambda x, _: case.call(x, mesh))


def test_mesh_slices(ranks):
    cases = for_all_collectives(2, 3, lambda cases: cases[0], "mesh")  # together, for one mesh
    results = ranks(4).run(in_subgroups, cases)
    assert_matches(cases, results[0::2])
    assert_matches(cases, results[1::2])


def typed_inputs(case, dtype):
    return [x.abs().clamp(max=2).to(dtype) for x in case.inputs()]


def in_dtypes(group, jobs):
    outputs = [case.call(typed_inputs(case, dtype)[group.rank()], group) for case, dtype in jobs]
    return [(y.dtype, y.to(torch.complex128)) for y in outputs]


def test_any_dtype(ranks):
    uneven, even = [(2, 3, 3), (2, 1, 3)], [(2, 3, 2)] * 2
    cases = [Case("all_gather", uneven, (1,)), Case("all_to_all", uneven, (2, 1))]
    cases += [Case("halo_pad", uneven, (1, (3, 2)), {"mode": mode}) for mode in MODES]
    cases += [Case("reduce_scatter", even, (dim,)) for dim in (1, 2)]
    cases += [Case("all_reduce", even, options={"op": op}) for op in ("sum", "max", "product")]
    jobs = [
        (case, dtype)
        for case in cases
        for dtype in DTYPES
        if not (dtype.is_complex and case.options.get("op") == "max")
    ]
    for rank, results in enumerate(ranks(2).run(in_dtypes, jobs, backend="mixed")):
        for (case, dtype), (got_dtype, got) in zip(jobs, results, strict=True):
            xs = [x.to(torch.complex128).real for x in typed_inputs(case, dtype)]
            expected = case.whole(xs)[rank].to(dtype).to(torch.complex128)
            assert got_dtype == dtype and torch.equal(got, expected), (case, dtype)


def special_values(group):
    rank, nan = group.rank(), float("nan")
    x = torch.tensor([[nan, 1.0], [1.0, nan]][rank])
    assert all(sw.all_reduce(x, group, op=op).isnan().all() for op in REDUCTIONS)
    ramp = torch.arange(100_000.0)  # large enough for the backend's own reduction
    for op, sign in ("max", 1), ("min", -1):
        own, expected = ramp * sign * rank, ramp * sign
        torch.testing.assert_close(sw.all_reduce(own, group, op=op), expected)
        own[rank], expected[:2] = nan, nan
        torch.testing.assert_close(sw.all_reduce(own, group, op=op), expected, equal_nan=True)
    assert sw.all_reduce(torch.tensor(60000.0).half(), group, op="mean") == 60000
    z = torch.tensor([1j * (rank + 1)])
    assert sw.all_gather(z.conj(), 0, group).tolist() == [-1j, -2j]
    assert sw.all_gather(z.conj().imag, 0, group).tolist() == [-1, -2]
    assert sw.all_reduce(z.conj(), group) == -3j
    assert sw.all_to_all(z.conj().expand(2, 2), 1, 1, group).tolist() == [[-1j, -2j]] * 2
    assert (sw.reduce_scatter(z.conj().expand(2, 3), 1, group) == -3j).all()
    with torch.inference_mode():
        assert sw.all_gather(torch.ones(2, 1) * rank, 1, group).tolist() == [[0, 1]] * 2
    with torch.autocast("cpu"):
        for op in REDUCTIONS:
            assert sw.all_reduce(torch.ones(2).bfloat16(), group, op=op).dtype == torch.bfloat16
        mixed = torch.full((2, 1), rank, dtype=torch.float16)
        assert sw.all_gather(mixed, 1, group).tolist() == [[0, 1]] * 2
        assert sw.halo_pad(mixed, 1, (2, 2), group, mode="circular").dtype == torch.float16
    assert sw.shard(torch.arange(9), 0, group, multiple_of=4).tolist() == [
        [0, 1, 2, 3],
        [4, 5, 6, 7, 8],
    ][rank]  # fmt: skip
    assert sw.shard(torch.arange(3), 0, group, sizes=[0, 3]).tolist() == [[], [0, 1, 2]][rank]

    leaf = torch.zeros(2, requires_grad=True)
    sw.all_reduce(leaf.exp(), group).mul_(3).sum().backward()  # The output may be written.
    assert leaf.grad.tolist() == [6, 6]


def test_special_values(ranks):
    ranks(2).run(special_values)


def tangents(group, cases):
    results = []
    for case in cases:
        x, tangent = (c.inputs()[group.rank()] for c in (case, replace(case, seed=case.seed + 1)))
        with forward_ad.dual_level():
            y = case.call(forward_ad.make_dual(x, tangent), group)
            results.append(forward_ad.unpack_dual(y).tangent)
    return results


def test_forward_mode(ranks):
    def matches(cases):
        case, *got = next(zip(cases, *ranks(2).run(tangents, cases, backend="late"), strict=True))
        _, expected = torch.autograd.functional.jvp(
            lambda *xs, case=case: tuple(y.clone() for y in case.whole(list(xs))),
            tuple(case.inputs()),
            tuple(replace(case, seed=case.seed + 1).inputs()),
        )
        torch.testing.assert_close(got, list(expected), msg=str(case))

    for_all_collectives(2, 4, matches, "tangents")


def started_alone(group):
    """Rank 1 starts only after rank 0's starts have returned, and waits in the other order."""
    rank, store = group.rank(), dist.PrefixStore("started alone", group.get_group_store())
    x = torch.full((2, 2), rank + 1.0, requires_grad=True)
    if rank == 1:
        store.wait(["started"])
        store.delete_key("started")
    handles = [
        sw.all_gather_async(x, 1, group, check=False),
        sw.reduce_scatter_async(x, 1, group, check=False),
        sw.all_to_all_async(x, 0, 1, group, check=False),
    ]
    if rank == 0:
        assert not any(handle.is_completed() for handle in handles)
        store.set("started", "")
    with torch.no_grad():
        for handle in handles[::-1] if rank else handles:
            handle.wait()
    assert all(handle.is_completed() and handle.wait() is handle.wait() for handle in handles)
    sum(10**n * handle.wait().sum() for n, handle in enumerate(handles)).backward()
    return [handle.wait().tolist() for handle in handles], x.grad.tolist()


@pytest.mark.parametrize("transport", ["native", "python"])
def test_starts_do_not_block(ranks, transport):
    expected = [[[1, 1, 2, 2]] * 2, [[3], [3]], [[1, 1, 2, 2]]], [[112, 112]] * 2
    assert ranks(2).run(started_alone, backend=transport) == [expected] * 2


def dropping(group):
    x = torch.full((2, 3), group.rank() + 1.0, requires_grad=True)
    gc.disable()
    try:
        handle = sw.all_gather_async(x, 1, group)
        if group.rank():
            assert handle.wait().sum() == 18
        output = weakref.ref(handle._output)
        del handle
        assert output() is None
    finally:
        gc.enable()
    return sw.all_reduce(x, group).sum().item()


def test_a_dropped_handle_is_harmless_and_freed(ranks):
    assert ranks(2).run(dropping, backend="mixed") == [18, 18]


def buffers_used(group):
    spy, x = Spy(backend.transport()), torch.ones(1, 4, 3)
    with backend.use(backend.setting(), spy):
        outputs = [
            sw.all_gather(x, 1, group),
            sw.reduce_scatter(x, 1, group),
            sw.all_to_all(x, 1, 0, group),
        ]
    for output, (_, recv, send, *_) in zip(outputs, spy.calls, strict=True):
        assert (recv.data_ptr(), send.data_ptr()) == (output.data_ptr(), x.data_ptr())


def test_an_outermost_dimension_is_not_copied(ranks):
    ranks(2).run(buffers_used)


def _wait_outside_inference_mode(group):
    with torch.inference_mode():
        handle = sw.all_gather_async(torch.full((2, 1), group.rank()), 1, group)
    assert handle.wait().tolist() == [[0, 1], [0, 1]]


def test_a_handle_outlives_inference_mode(ranks):
    ranks(2).run(_wait_outside_inference_mode)


def uneven_cuts_of_permuted_tensors(group, device):
    rank = group.rank()
    wholes = [torch.arange(240.0, device=device).view(2, 6, 5, 4) + r for r in range(2)]
    layouts = (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    )
    for laid_out in layouts:
        mine, pieces = laid_out(wholes[rank]), [x.tensor_split(2, 2)[rank] for x in wholes]
        torch.testing.assert_close(sw.all_to_all(mine, 2, 3, group), torch.cat(pieces, 3))
        torch.testing.assert_close(sw.reduce_scatter(mine, 2, group), sum(pieces))
    only_rank_0 = wholes[0][:, : 0 if rank else 6]
    expected = wholes[0].tensor_split(2, 2)[rank]
    torch.testing.assert_close(sw.all_to_all(only_rank_0, 2, 1, group), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_uneven_cuts_of_permuted_and_empty_tensors(request, device):
    pool = request.getfixturevalue("ranks" if device == "cpu" else "cuda_ranks")
    pool(2).run(uneven_cuts_of_permuted_tensors, device)
