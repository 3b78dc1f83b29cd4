"""`kernel=`: callables, declared kernels, the libraries' adapters and the SDPA operators."""

import functools
import itertools
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import flash_stand_ins
import seqweave as sw
from attention_cases import Case, assert_matches, calls, check, dense_attention, run_on_rank
from flash_stand_ins import check_with_stand_ins, with_stand_ins
from properties import for_all
from seqweave.attention.kernels import libraries, sdpa
from seqweave.attention.kernels.base import Documents, KernelOptions
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.key_masks import KeyMasked
from seqweave.ranks import own_groups


@pytest.mark.parametrize("chunks", ["auto", 1, 4])
def test_a_plain_callable(ranks, chunks):
    case = Case((4, 0, 3), heads=6, kv_heads=2, batch=2, value_width=4)
    case = case.but(kernel=dense_attention, chunks=chunks)
    frozen = replace(case, frozen=("q",)), replace(case, frozen=("q", "k", "v"))
    check(
        ranks(3), case, case.but(replicated=(1, 2)), replace(case, heads=2), *frozen, backend="late"
    )


def with_causal_callable(group, case):
    return run_on_rank(group, case.but(kernel=functools.partial(dense_attention, is_causal=True)))


def test_a_callable_sees_whole_heads(ranks):
    case = Case((4, 3), heads=3, options={"chunks": 8})
    assert_matches(case.but(is_causal=True), ranks(2).run(with_causal_callable, case))


def test_checkpointing_frees_what_a_callable_saves():
    storages = []

    def kernel(q, k, v):
        storages.append(weakref.ref(q.untyped_storage()))
        return dense_attention(q, k, v)

    def attend(q, k, v, **options):
        out = checkpoint(sw.attention, q, k, v, **options, kernel=kernel, use_reentrant=False)
        assert [storage() for storage in storages] == [None, None]
        return out

    case = Case((5,), options={"chunks": 2})
    assert_matches(case, [run_on_rank(None, case, attend)])
    assert len(storages) == 4


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda q, k, v: q.transpose(1, 2), r"must return torch.float64 \[1, 5, 4, 8\]"),
        (lambda q, k, v: (q, None), "but returned tuple"),
        (lambda q, k, v: q.detach(), "its output has no gradient"),
        (lambda q, k, v: q * torch.ones((), requires_grad=True), "besides q, k and v"),
    ],
)
def test_a_callable_that_would_go_wrong_is_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        run_on_rank(None, Case((5,), options={"kernel": kernel}))


class Declared(Blockwise):
    name = "declared"
    abilities = frozenset({"backward", "causal", "row_ranges"})


def test_a_declared_kernel(ranks):
    case = Case((4, 3), heads=3, options={"kernel": Declared(), "is_causal": True, "chunks": 4})
    check(ranks(2), case)
    one_rank = replace(case, sizes=(5,))
    attend = torch.compile(sw.attention, fullgraph=True, backend="aot_eager")
    assert_matches(one_rank, [run_on_rank(None, one_rank, attend)])
    with pytest.raises(ValueError, match="'declared' does not support attn_mask, dropout_p"):
        run_on_rank(None, replace(one_rank, mask_shape=(5, 5)).but(dropout_p=0.1))


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4"])
def test_flash_adapters(ranks, name):
    cases = calls(2).map(lambda case: replace(case, mask_shape=None).but(kernel=name))
    for_all(cases, 60, functools.partial(check_with_stand_ins, ranks(2)), seed=name)
    tall = Case((9, 8), key_sizes=(2, 1)).but(kernel=name)
    check_with_stand_ins(ranks(2), tall.but(is_causal=True), tall.but(window=(15, None)))


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4"])
def test_flash_adapters_on_packed_documents(ranks, name):
    case = Case((11, 9), heads=3, kv_heads=1, width=6, sinks=True)
    case = case.but(kernel=name, cu_seqlens=[0, 1, 4, 4, 7, 13, 15, 18, 20])
    patterns = (
        {},
        {"is_causal": True},
        {"window": (2, 0)},
        {"window": (1, None)},
        {"window": (1, 1)},
        {"window": (None, 2)},
        {"window": (0, 5)},
    )
    pipelines = 1, sw.Pipeline(2, share_heads=True, first=1, last=2)
    cases = (case.but(**pattern, chunks=chunks) for pattern in patterns for chunks in pipelines)
    check_with_stand_ins(ranks(2), *cases)


def margins(group, case):
    operators = flash_stand_ins.FLASH3_OPERATORS
    with (
        mock.patch.object(operators, "fwd", wraps=operators.fwd) as forward,
        mock.patch.object(operators, "bwd", wraps=operators.bwd) as backward,
    ):
        run_on_rank(group, case)
    return {call.kwargs["sm_margin"] for call in forward.mock_calls + backward.mock_calls}


def test_flash3_leaves_multiprocessors_only_beside_a_transfer(ranks):
    cases = [Case((4, 3)).but(kernel="flash3", chunks=chunks) for chunks in (1, 2)]
    spare = own_groups.MULTIPROCESSORS
    assert ranks(2).run(with_stand_ins, cases, margins) == [[{0}, {spare}]] * 2
    assert with_stand_ins(None, [replace(cases[1], sizes=(7,))], margins) == [{0}]


def test_sage_adapter(ranks):
    options = {"kernel": "sage", "chunks": 2, "is_causal": True, "scale": 0.2}
    case = Case((4, 3), kv_heads=1, frozen=("q", "k", "v"), options=options)
    check_with_stand_ins(ranks(2), case, case.but(cu_seqlens=[0, 3, 7]))
    # Centred keys give the same softmax, so only the keys themselves can show a missing copy.
    q, k, v = case.whole_inputs().values()
    with_stand_ins(
        None,
        [KernelOptions(0.2)],
        lambda _, options: libraries.BY_NAME["sage"].forward(q, k, v, options),
    )
    assert torch.equal(k, case.whole_inputs()["k"])
    with pytest.raises(ValueError, match="'sage' does not support gradients"):
        with_stand_ins(None, [replace(case, sizes=(7,), frozen=())])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "sage"}, "'sage' does not support softcap"),
        ({"kernel": "flash2", "dropout_p": 0.1}, "softcap together with dropout_p"),
        ({"kernel": KeyMasked(libraries.FlashAttention2())}, "does not support softcap"),
        ({"kernel": sdpa.FLASH}, "does not support softcap"),
    ],
)
def test_kernels_that_cannot_cap_scores_refuse(options, message):
    case = Case((5,), frozen=("q", "k", "v"), options=options).but(softcap=2.0)
    with pytest.raises(ValueError, match=message):
        with_stand_ins(None, [case])


def test_calls_that_share_a_plan_keep_their_own_softcap(ranks):
    case = Case((4, 3), heads=3).but(is_causal=True, chunks=2, kernel=sdpa.MATH)
    check(ranks(2), *(case.but(softcap=softcap) for softcap in (0.5, 2, None)))


def test_a_missing_library_is_named():
    with (
        mock.patch.dict("sys.modules", {"flash_attn_3": None}),
        pytest.raises(ValueError, match="'flash3' is not installed"),
    ):
        run_on_rank(None, Case((3,), options={"kernel": "flash3"}))


def test_sdpa_kernel_is_honoured():
    case = Case((700,), heads=8, options={"is_causal": True})
    with sdpa_kernel(SDPBackend.MATH):
        assert "sdpa (math)" in str(sw.explain(**case.local_inputs(0), group=None))
        assert_matches(case, [run_on_rank(None, case)])


@pytest.mark.parametrize("kernel", [sdpa.FLASH, sdpa.EFFICIENT, sdpa.CUDNN], ids=lambda k: k.name)
@pytest.mark.parametrize("rows", [1, 40])
def test_cuda_operators_accept_our_calls(kernel, rows):
    """On the meta device, which checks arguments and gives shapes with no GPU."""
    q, k = (torch.empty(2, n, 4, 20, dtype=torch.bfloat16, device="meta") for n in (rows, 50))
    options = sw.KernelOptions(
        0.1,
        left=3 if "window" in kernel.abilities else None,
        mask=q.new_empty(2, 1, 1, 50) if "mask" in kernel.abilities else None,
    )
    result = kernel.forward(q, k, k, options)
    assert (result.out.shape, result.lse.shape) == (q.shape, (2, 4, rows))
    dq, dk, dv, _ = kernel.backward(q, q, k, k, result, options)
    assert (dq.shape, dk.shape, dv.shape) == (q.shape, k.shape, k.shape)


def test_cuda_flash_accepts_packed_documents():
    q = torch.empty(1, 40, 4, 16, dtype=torch.bfloat16, device="meta")
    documents = Documents(torch.empty(4, dtype=torch.int32, device="meta"), 20)
    options = sw.KernelOptions(0.1, causal=True, documents=documents)
    result = sdpa.FLASH.forward(q, q, q, options)
    assert (result.out.shape, result.lse.shape) == (q.shape, (1, 4, 40))
    assert sdpa.FLASH.backward(q, q, q, q, result, options)[0].shape == q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packs_and_key_masks_on_cuda(cuda_ranks, dtype):
    case = Case((301, 211), 4, 2, width=64, dtype=dtype, device="cuda", seed=2)
    edges = [*range(0, 512, 37), 512]
    patterns = (
        {"is_causal": True},
        {"cu_seqlens": edges, "window": (5, 9)},
        {"blocks": [(a, b, 0, b) for a, b in itertools.pairwise(edges)]},
    )
    masked = replace(case, mask_shape=(512,))
    cases = [x.but(**pattern) for x in (case, masked) for pattern in patterns]
    check(cuda_ranks(2), *cases, tolerance=0.02 if dtype == torch.float16 else 0.1)


def under_sdpa_backend(group, case, backend, name):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert name in str(
            sw.explain(group=group, **case.arguments(case.local_inputs(group.rank())))
        )
        return run_on_rank(group, case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "kernel", "options"),
    [
        (SDPBackend.FLASH_ATTENTION, sdpa.FLASH, {}),
        (SDPBackend.FLASH_ATTENTION, sdpa.FLASH, {"cu_seqlens": [*range(0, 511, 37), 511]}),
        (SDPBackend.EFFICIENT_ATTENTION, sdpa.EFFICIENT, {}),
        (SDPBackend.CUDNN_ATTENTION, sdpa.CUDNN, {}),
    ],
)
def test_each_cuda_operator(cuda_ranks, backend, kernel, options):
    case = Case((301, 210), 3, 1, width=64, dtype=torch.float16, device="cuda", options=options)
    case = case.but(is_causal=True, chunks=sw.Pipeline(2, share_heads=True, first=1, last=1))
    results = cuda_ranks(2).run(under_sdpa_backend, case, backend.name, kernel.name)
    assert_matches(case, results, tolerance=0.02)
