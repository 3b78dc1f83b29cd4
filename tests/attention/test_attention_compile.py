"""Attention under torch.compile and activation checkpointing."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqweave as sw
from attention_cases import Case, Form, assert_matches, check, dense_attention, run_on_rank
from seqweave.attention import call, probe
from seqweave.check.ulysses import sdpa
from seqweave_ops import backend

EVERYTHING = Case(
    (5, 3),
    heads=3,
    kv_heads=1,
    mask_shape=(3, 11, 11),
    mask_kind="learned",
    sinks=True,
    form=Form("across", "head", pairs=3),
    options={
        "is_causal": True,
        "scale": 0.4,
        "softcap": 1.5,
        "window": (6, None),
        "cu_seqlens": [0, 4, 11],
        "replicated": (1, 2),
        "chunks": sw.Pipeline(2, share_heads=True, first=1, last=1),
    },
)
PLAIN = Case((5, 3), heads=6, options={"chunks": 3})


def compiled(fullgraph=True, compiler="aot_eager", function=sw.attention, **arguments):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend=compiler)(**arguments)


def checkpointed(q, k, v, keep_attention=False, reentrant=False, **options):
    def layer(q, k, v):
        return sw.attention(q * 2, k, v, **options).exp().log()

    extra = {}
    if keep_attention:
        kept = [torch.ops.seqweave.attention.default]
        extra["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(layer, q / 2, k, v, use_reentrant=reentrant, **extra)


def test_every_option_in_one_graph(ranks):
    unchecked = PLAIN.but(check=False, sizes=[5, 3])
    frozen = replace(PLAIN, frozen=("k",)), replace(PLAIN, frozen=("q", "k", "v"))
    check(ranks(2), EVERYTHING, unchecked, *frozen, attend=compiled, backend="late")


def test_inductor(ranks):
    check(ranks(2), EVERYTHING, attend=functools.partial(compiled, compiler="inductor"))


def test_a_callable_kernel_breaks_the_graph_and_stays_right(ranks):
    attend = functools.partial(compiled, fullgraph=False)
    check(ranks(2), PLAIN.but(kernel=dense_attention), attend=attend)


def changing_lengths(group, cases):
    torch.compiler.reset()
    counters.clear()
    attend = torch.compile(sw.attention, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        results = [run_on_rank(group, case, attend) for case in cases]
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    return results


def test_new_lengths_reuse_one_graph(ranks):
    cases = [replace(PLAIN, sizes=sizes) for sizes in [(5, 7), (5, 4), (9, 2)]]
    results = ranks(2).run(changing_lengths, cases)
    for case, by_rank in zip(cases, zip(*results, strict=True), strict=True):
        assert_matches(case, by_rank)


def two_independent_calls(group):
    def both(a, b):
        # Left alone, Inductor runs the second first where that lowers the peak memory.
        return sw.attention(a, a, a, group), sw.attention(b, b, b, group).sum(1)

    torch.compiler.reset()
    torch.manual_seed(group.rank())
    lengths = (400, 4) if group.rank() else (4, 400)
    inputs = [torch.randn(1, n, 2, 8, dtype=torch.float64, requires_grad=True) for n in lengths]
    results = []
    for function in both, torch.compile(both, fullgraph=True):
        with torch.no_grad():
            outs = function(*inputs)
        loss = sum(out.sum() for out in function(*inputs))
        results.append([*outs, *torch.autograd.grad(loss, inputs)])
    return results


def test_ranks_with_uneven_shards_keep_calls_in_order(ranks):
    for eager, inductor in ranks(2).run(two_independent_calls, timeout=300):
        torch.testing.assert_close(inductor, eager, atol=1e-9, rtol=1e-9)


class Seeing(TorchDispatchMode):
    """Like selective checkpointing's mode, it lets compiled code run under it."""

    def __init__(self):
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


@torch.no_grad()
@torch.compiler.config.patch(force_disable_caches=True)
def test_inductor_s_code_passes_the_dispatcher_by_unless_a_mode_watches():
    torch.compiler.reset()
    attend, x = torch.compile(sw.attention, fullgraph=True), torch.randn(1, 5, 2, 8)
    attend(x, x, x, None)
    with torch.profiler.profile() as profiled:
        torch.testing.assert_close(attend(x, x, x, None), sdpa(x, x, x))
    assert "seqweave::attention" not in [event.name for event in profiled.events()]
    with Seeing() as mode:
        attend(x, x, x, None)
    assert mode.seen == [torch.ops.seqweave.attention.default]


def counting_exchanges(group, case, attend):
    transport = backend.transport()
    with mock.patch.object(transport, "all_to_all", wraps=transport.all_to_all) as spy:
        return run_on_rank(group, case, attend), spy.call_count


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"reentrant": True}, 3),
        ({}, 3),
        ({"kernel": dense_attention}, 3),
        ({"keep_attention": True}, 2),
    ],
)
def test_checkpointing_reruns_forward_at_most_once(ranks, options, passes):
    attends = [functools.partial(checkpointed, **options)]
    if not options.keys() & {"reentrant", "kernel"}:
        attends.append(functools.partial(compiled, function=checkpointed, **options))
    for attend in attends:
        results, exchanges = zip(*ranks(2).run(counting_exchanges, PLAIN, attend), strict=True)
        assert_matches(PLAIN, results)
        assert exchanges == (6 * passes,) * 2


def first_calls_on_new_groups(world, case):
    """The first call measures the link, which must leave no trace in the caller's modes."""
    kept = [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    context = functools.partial(create_selective_checkpoint_contexts, kept)

    def selective(q, k, v, **options):
        return checkpoint(
            sw.attention, q, k, v, **options, kernel=sdpa, use_reentrant=False, context_fn=context
        )

    first, second = dist.new_group(), dist.new_group()
    with torch.inference_mode():
        run_on_rank(second, replace(case, frozen=("q", "k", "v")))
    return run_on_rank(first, case, selective), run_on_rank(second, case)


def test_the_first_call_may_be_under_any_mode(ranks):
    for results in zip(*ranks(2).run(first_calls_on_new_groups, Case((5, 3))), strict=True):
        assert_matches(Case((5, 3)), results)


def test_checkpointing_with_a_rank_that_has_no_work(ranks):
    check(ranks(3), Case((4, 3, 0), heads=2, options={"chunks": 1}), attend=checkpointed)


def dropped_twice(group, case):
    """On a slow link, a call with gradients would be planned unlike one without."""
    slow = probe.TYPICAL_CPU._replace(link=3e8)
    results = []
    for attend in sw.attention, checkpointed, functools.partial(checkpointed, reentrant=True):
        torch.manual_seed(0)
        with mock.patch.object(call, "machine_of", return_value=slow):
            results.append(run_on_rank(group, case, attend))
    return results


DROPOUT = Case((256, 256), heads=8, width=64, options={"dropout_p": 0.5})


def test_checkpointing_repeats_the_dropout_mask(ranks):
    for plain, *others in ranks(2).run(dropped_twice, DROPOUT):
        torch.testing.assert_close(others, [plain, plain])


@pytest.mark.gpu
def test_dropout_and_compile_on_cuda(cuda_ranks):
    case = replace(DROPOUT, dtype=torch.float16, device="cuda")
    for plain, *others in cuda_ranks(2).run(dropped_twice, case):
        torch.testing.assert_close(others, [plain, plain], atol=0.03, rtol=0.03)
    attend = functools.partial(compiled, compiler="inductor")
    check(cuda_ranks(2), case.but(dropout_p=0.0), attend=attend, tolerance=0.02)


def test_new_boundaries_in_a_list_reuse_one_graph():
    torch.compiler.reset()
    attend = torch.compile(sw.attention, fullgraph=True, backend="aot_eager")
    for cut in range(2, 14):  # more than the compiler's limit on recompilations
        case = Case((16,)).but(cu_seqlens=[0, cut, 16])
        assert_matches(case, [run_on_rank(None, case, attend)])


def captured(group, case):
    inputs, weights = case.local_inputs(group.rank()), case.loss_weights(group.rank())

    def step():
        out = sw.attention(**inputs, group=group, **case.options)
        return out.detach(), *torch.autograd.grad(out, list(inputs.values()), weights)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = step()
    for result in results:
        result.zero_()
    graph.replay()
    torch.testing.assert_close(results, expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_cuda_graph_capture(cuda_ranks):
    case = Case((300, 200), width=64, dtype=torch.bfloat16, device="cuda")
    cuda_ranks(2).run(captured, case.but(check=False, sizes=case.sizes, chunks=2))
