"""The fused norm and rotation equal the unfused ones, in output and every gradient."""

import functools
import itertools
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqweave as sw
from attention_cases import (
    Case,
    Form,
    assert_matches,
    check,
    dense_attention,
    forms,
    joined,
    one_process,
    run_on_rank,
    unfused,
)
from properties import for_all
from seqweave_ops import backend
from values import expect

WAN = Case((5, 3), heads=4, kv_heads=2, form=Form(pairs=4), options={"chunks": 2})
TRAINABLE = "q", "k", "v", "q_weight", "k_weight"
ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Widths and forms of real models, and one that is aligned to nothing.
MODELS = [
    (128, Form("across", "across", 64)),
    (128, Form("head", "head", 64, per_sample=True)),
    (96, Form("head", "across", 24, interleaved=False, eps=0)),
    (80, Form(None, None, 16, interleaved=False, per_sample=True)),
    (64, Form("head", None)),
    (7, Form("across", "head", 2, eps=0)),
]


@pytest.fixture(params=["late", "native", "triton", ON_CUDA])
def implementation(request, ranks):
    """The twins, the extension, the interpreter or CUDA: pools, their backend and device."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda_ranks"), "native", "cuda"
    return ranks, request.param, "cpu"


def test_every_subset_frozen(implementation):
    pools, name, device = implementation
    case = replace(WAN.but(chunks=1), form=Form("across", "head", 3), device=device)
    if name == "triton":  # each launch takes the interpreter tens of milliseconds
        case = replace(case, sizes=(2,), heads=2, kv_heads=1)
    subsets = (s for n in range(6) for s in itertools.combinations(TRAINABLE, n))
    check(pools(len(case.sizes)), *(replace(case, frozen=s) for s in subsets), backend=name)


def test_model_widths_with_text_and_an_empty_shard(implementation):
    pools, name, device = implementation
    base = Case((5, 0), heads=3, kv_heads=1, batch=2, layout="fused", device=device)
    variants = itertools.cycle([{"replicated": (2, 0), "chunks": 1}, {"chunks": 1}])
    cases = [replace(base.but(**next(variants)), width=w, form=form) for w, form in MODELS]
    check(pools(2), *cases, backend=name)


def alone(case, apply):
    """The transformed q and k, and the gradients, by name."""
    inputs = case.local_inputs(0)
    del inputs["v"]
    results = apply(case.arguments(inputs)["qk_transform"], inputs["q"], inputs["k"])
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator).to(x.device, case.dtype) for x in results]
    sum((x * grad).sum() for x, grad in zip(results, grads, strict=True)).backward()
    named = dict(zip(("new q", "new k"), results, strict=True))
    named |= {name: x.grad for name, x in inputs.items() if x.requires_grad}
    return {name: x.detach().cpu() for name, x in named.items()}


def unfused_in_fp64(transform, q, k):
    wide = {name: x.double() for name, x in vars(transform).items() if torch.is_tensor(x)}
    return [x.to(q.dtype) for x in unfused(replace(transform, **wide), q.double(), k.double())]


def alone_on_rank(group, cases):
    return [alone(case, sw.NormRope.__call__) for case in cases]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_called_alone_it_rounds_once(implementation, dtype):
    pools, name, device = implementation
    layouts = itertools.cycle(["fused", "contiguous", "transposed", "strided"])
    base = Case((300 if device == "cuda" else 3,), 3, 2, batch=2, dtype=dtype, device=device)
    cases = [replace(base, width=w, form=form, layout=next(layouts)) for w, form in MODELS]
    cases += [replace(cases[0], sizes=(0,)), replace(cases[1], batch=0)]
    (results,) = pools(1).run(alone_on_rank, cases, backend=name, timeout=300)
    step = torch.finfo(dtype).eps
    noise = 1e-12 if dtype == torch.float64 else 2e-4 if device == "cuda" else 2e-5
    for case, ours in zip(cases, results, strict=True):
        torch.testing.assert_close(ours, alone(case, unfused_in_fp64), atol=noise, rtol=step)
        assert ours["new q"].is_contiguous()


def test_weight_gradients_of_many_tiles_a_program_repeat_every_bit(implementation):
    pools, name, device = implementation
    rows = 9000 if device == "cuda" else 10
    case = Case((rows,), heads=7, width=200, form=Form("across", "head", 8), device=device)
    ((first, second),) = pools(1).run(alone_on_rank, [case] * 2, backend=name)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, alone(case, unfused), atol=1e-9, rtol=1e-9)


def test_the_twins_blocks_keep_their_positions():
    base = Case((9,), heads=4, kv_heads=2, batch=2, options={"replicated": (2, 1), "chunks": 2})
    with backend.use("python"), mock.patch("seqweave_ops.norm_rope.CPU_BLOCK_ELEMENTS", 70):
        cases = forms(8).map(lambda form: replace(base, form=form))
        for_all(cases, 12, lambda case: assert_matches(case, [run_on_rank(None, case)]))


def test_a_result_may_be_changed_in_place():
    def doubled(apply, transform, q, k):
        return [x.mul_(2) for x in apply(transform, q, k)]

    ours, theirs = (
        alone(WAN, functools.partial(doubled, f)) for f in (sw.NormRope.__call__, unfused)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("wire", "bound"), [(torch.bfloat16, 1e-2), (torch.float8_e4m3fn, 0.12)])
def test_narrow_wire(implementation, wire, bound):
    pools, name, device = implementation
    case = replace(WAN.but(wire_dtype=wire), width=16, batch=2, dtype=torch.float32, device=device)
    exact = one_process(case)
    ours = joined(case, pools(2).run(run_on_rank, case, backend=name), exact)
    for key in exact:
        error = (ours[key] - exact[key]).norm() / exact[key].norm()
        expect(bound / 100 < error < bound, f"{key} is off by {error}")


def under_autocast(q, k, v, **options):
    with torch.autocast(q.device.type, torch.bfloat16):
        out = sw.attention(q, k.bfloat16(), v, **options)
    assert out.dtype == torch.bfloat16
    return out.float()


def test_autocast(implementation):
    pools, name, device = implementation
    case = replace(WAN, dtype=torch.float32, device=device)
    check(pools(2), case, attend=under_autocast, tolerance=0.06, backend=name)


def test_a_callable_kernel_and_keys_of_their_own_length(ranks):
    only_weights = replace(WAN.but(kernel=dense_attention), frozen=("q", "k", "v"))
    cross = replace(WAN, key_sizes=(1, 6), form=Form())
    check(ranks(2), WAN.but(kernel=dense_attention), only_weights, cross, backend="late")


def unchecked_with_other_keys(group):
    case = replace(WAN, sizes=(3, 3), key_sizes=(3, 2)).but(
        check=False, sizes=[3, 3], key_sizes=[3, 2]
    )
    q, k, table = torch.ones(1, 3, 2, 8), torch.ones(1, 3 - group.rank(), 2, 8), torch.ones(3, 4)
    with pytest.raises(ValueError, match="keys cannot have a length of their own"):
        sw.attention(q, k, k, group, qk_transform=sw.NormRope(cos=table, sin=table), **case.options)


def test_rotating_keys_of_their_own_length_is_refused_even_unchecked(ranks):
    ranks(2).run(unchecked_with_other_keys)


def test_tables_may_require_grad_only_where_none_is_recorded():
    q, table = torch.ones(1, 3, 2, 8), torch.ones(3, 4, requires_grad=True)
    transform = sw.NormRope(cos=table, sin=table)
    for call in (
        lambda: transform(q, q),
        lambda: sw.attention(q, q, q, None, qk_transform=transform),
    ):
        with pytest.raises(ValueError, match="no gradient"):
            call()
        with torch.no_grad():
            call()


def layer(q, k, v, q_weight, k_weight, cos, sin, group, fused=True):
    transform = sw.NormRope(q_weight * 1, k_weight, WAN.form.eps, cos, sin)
    if fused:
        return sw.attention(q * 1, k, v, group, qk_transform=transform, chunks=2)
    return sw.attention(*transform(q, k), v, group, chunks=2)


def through(function, q, k, v, qk_transform, group, **_):
    tensors = (getattr(qk_transform, name) for name in ("q_weight", "k_weight", "cos", "sin"))
    return function(q, k, v, *tensors, group)


def compiled_once(group, cases, fused):
    torch.compiler.reset()
    function = torch.compile(
        functools.partial(layer, fused=fused), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        return [run_on_rank(group, case, functools.partial(through, function)) for case in cases]


@pytest.mark.parametrize("fused", [True, False])
def test_built_inside_one_graph_that_serves_new_lengths(ranks, fused):
    cases = [replace(WAN, sizes=sizes, frozen=("k",)) for sizes in [(5, 7), (9, 3)]]
    results = ranks(2).run(compiled_once, cases, fused)
    for case, by_rank in zip(cases, zip(*results, strict=True), strict=True):
        assert_matches(case, by_rank)


def checkpointed(group, mode):
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        kept = [torch.ops.seqweave.attention.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    attend = functools.partial(through, functools.partial(checkpoint, layer, **options))
    transport = backend.transport()
    with mock.patch.object(transport, "all_to_all", wraps=transport.all_to_all) as spy:
        return run_on_rank(group, WAN, attend), spy.call_count


@pytest.mark.parametrize(("mode", "passes"), [("reentrant", 3), ("plain", 3), ("selective", 2)])
def test_checkpointing(ranks, mode, passes):
    results, exchanges = zip(*ranks(2).run(checkpointed, mode), strict=True)
    assert_matches(WAN, results)
    assert exchanges == (4 * passes,) * 2


@pytest.mark.parametrize(
    ("form", "kept"), [(Form(None, None, 4), ""), (Form(None, "head", 4), "k")]
)
def test_only_a_norm_keeps_its_input_for_backward(form, kept):
    case = replace(WAN, sizes=(5,), form=form)
    inputs = case.local_inputs(0)
    out = sw.attention(group=None, **case.arguments(inputs))  # It keeps its node alive.
    saved = out.grad_fn.saved_tensors
    assert "".join(name for name in "qkv" if any(x is inputs[name] for x in saved)) == kept


def test_explain_names_the_form():
    case = replace(WAN, sizes=(5,))
    text = str(sw.explain(group=None, **case.arguments(case.local_inputs(0))))
    assert "norm of k over 16 channels with eps 0.001, interleaved rotation of 8 channels" in text


def profiled_forward(group, case):
    """Counts of the schedule's steps, and of the operators outside them that touch much memory."""
    arguments = case.arguments(case.local_inputs(group.rank()))
    sw.attention(group=group, **arguments)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        sw.attention(group=group, **arguments)
    steps, others = Counter(), Counter()
    for event in recorded.events():
        step = event
        while step is not None and not step.name.startswith("seqweave::"):
            step = step.cpu_parent
        action = "" if step is None else " ".join(step.name.removeprefix("seqweave::").split()[:2])
        if step is event:
            steps[action] += 1
        elif (
            event.name.startswith("aten::")
            and not action.startswith(("pack", "unpack", "statistics"))
            and any(torch.Size(shape).numel() >= 16 * case.width for shape in event.input_shapes)
        ):
            others[event.name.removeprefix("aten::")] += 1
    return steps, others


@pytest.mark.parametrize(("norm", "batch"), [("across", 1), ("head", 2)])
def test_one_forward_copies_nothing_but_its_packs_and_unpacks(ranks, norm, batch):
    case = Case((16, 16), heads=6, batch=batch, width=16, form=Form(norm, norm, 8)).but(chunks=3)
    moves_no_data = {"alias", "as_strided", "detach", "new_empty", "slice", "to", "transpose"}
    moves_no_data |= {"empty_like", "unsqueeze", "view"}
    for steps, others in ranks(2).run(profiled_forward, case):
        copies = {n: count for n, count in steps.items() if "pack" in n or "statistics" in n}
        statistics = {"statistics q": 1, "statistics k": 1} if norm == "across" else {}
        assert copies == {"pack in": 3, "unpack out": 3} | statistics
        work = {name: count for name, count in others.items() if name not in moves_no_data}
        assert work == {"_scaled_dot_product_flash_attention_for_cpu": 3}


def kernels_on_the_gpu(group, case):
    from triton import knobs

    arguments, launches = case.arguments(case.local_inputs(group.rank())), Counter()

    def count(launch):
        launches[launch.get()["name"]] += 1

    knobs.runtime.launch_enter_hook.add(count)
    try:
        sw.attention(group=group, **arguments)
    finally:
        knobs.runtime.launch_enter_hook.remove(count)
    return launches


@pytest.mark.gpu
def test_one_forward_launches_one_pack_and_one_unpack_a_chunk(cuda_ranks):
    case = Case((256, 256), 6, width=64, form=Form(pairs=32), dtype=torch.bfloat16, device="cuda")
    for launches in cuda_ranks(2).run(kernels_on_the_gpu, case.but(chunks=3)):
        counts = [launches[f"{name}_kernel"] for name in ("pack", "unpack", "statistics")]
        assert counts == [3, 3, 2]
