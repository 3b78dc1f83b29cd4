"""Whichever attention function a model calls is split, and gives one process's result."""

import copy
import gc
import inspect
import weakref
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import ModuleType
from unittest import mock

import pytest
import torch
from test_compiled_blocks import compiling
from test_exactness import TEXT, TOKENS, assert_same_step, model_of, rerun, some_tokens
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.attention.varlen import AuxRequest as VarlenRequest
from torch.nn.attention.varlen import varlen_attn

import flash_stand_ins
import seqweave as sw
from attention_cases import dense_attention, visible
from benchmarks.census.compare import gathers
from benchmarks.library_stand_ins import installed, on_the_cpu
from benchmarks.research_models import MODELS
from seqweave.attention.kernels import libraries

_USUAL = "softmax_scale=None, causal=False, softcap=0.0, deterministic=False"
_OF_2 = f"dropout_p=0.0, {_USUAL}, window_size=(-1, -1), alibi_slopes=None"
_OF_3 = f"{_USUAL}, window_size=(-1, -1), num_splits=1, return_attn_probs=False"
_OF_4 = f"{_USUAL}, window_size=(None, None), return_lse=False"
_EDGES = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
_OF_SAGE = "tensor_layout='HND', is_causal=False, sm_scale=None"
SIGNATURES = {
    "flash_attn.flash_attn_interface": [
        f"flash_attn_func(q, k, v, {_OF_2})",
        f"flash_attn_qkvpacked_func(qkv, {_OF_2})",
        f"flash_attn_kvpacked_func(q, kv, {_OF_2})",
        f"flash_attn_varlen_func(q, k, v, {_EDGES}, {_OF_2})",
        f"flash_attn_varlen_kvpacked_func(q, kv, {_EDGES}, {_OF_2})",
        f"flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, {_OF_2})",
    ],
    "flash_attn_interface": [f"flash_attn_func(q, k, v, {_OF_3})"],
    "flash_attn_3.flash_attn_interface": [  # as its releases are
        f"flash_attn_func(q, k, v, {_USUAL})",
        f"flash_attn_varlen_func(q, k, v, {_EDGES}, {_USUAL}, gives_a_pair=True)",
    ],
    "flash_attn.cute.interface": [f"flash_attn_func(q, k, v, {_OF_4})"],
    "sageattention": [
        f"sageattn(q, k, v, {_OF_SAGE}, **kwargs)",
        f"sageattn_qk_int8_pv_fp16_cuda(q, k, v, {_OF_SAGE}, pv_accum_dtype='fp32', **kwargs)",
        f"sageattn_qk_int8_pv_fp16_triton(q, k, v, {_OF_SAGE}, pv_accum_dtype='triton')",
        f"sageattn_varlen(q, k, v, {_EDGES}, is_causal=False, **kwargs)",
    ],
}


def _piece(q, k, v, causal, window, **options):
    """The diagonal ends at the last row and key."""
    sides = [None if side in (None, -1) else side for side in window]
    length = max(q.shape[1], k.shape[1])
    seen = visible(length, length, causal, sides)[length - q.shape[1] :, length - k.shape[1] :]
    return dense_attention(q, k, v, attn_mask=seen, **options)


def _definition(given):
    """As a kernel does, it takes addresses."""
    if "qkv" in given:
        q, k, v = given["qkv"].unbind(-3)
    else:
        q, k, v = given["q"], *(given["kv"].unbind(-3) if "kv" in given else map(given.get, "kv"))
    assert q.data_ptr() and k.data_ptr()
    CALLS.append((q.shape, given.get("pv_accum_dtype")))
    attend = partial(
        _piece,
        causal=given.get("causal", given.get("is_causal")),
        window=given.get("window_size", (-1, -1)),
        scale=given.get("softmax_scale", given.get("sm_scale")),
        softcap=given.get("softcap") or None,
        sinks=given.get("alibi_slopes"),
    )
    if given.get("tensor_layout") == "HND":
        return attend(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    if q.dim() == 4:
        sums = torch.einsum("bihd,bjhd->bhij", q, k).logsumexp(3) if "return_lse" in given else None
        return attend(q, k, v) if sums is None else (attend(q, k, v), sums)
    rows, keys = (given.get(f"cu_seqlens_{x}", given.get("cu_seqlens")).tolist() for x in "qk")
    pairs = zip(pairwise(rows), pairwise(keys), strict=True)
    parts = [attend(q[None, a:b], k[None, c:d], v[None, c:d])[0] for (a, b), (c, d) in pairs]
    out = torch.cat([*parts, torch.zeros_like(q[rows[-1] :])])
    return (out, out[..., 0].T) if given.get("gives_a_pair") else out


CALLS, LIBRARY = [], {}


@contextmanager
def stand_ins():
    modules = {"flash_attn_3._C": ModuleType("_C")}
    for name, signatures in SIGNATURES.items():
        module = modules[name] = LIBRARY[name] = ModuleType(name)
        if name != "sageattention":
            vars(module).update(vars(flash_stand_ins.MODULES.get(name, module)))
        vars(module).update(define=_definition, _wrapped_flash_attn_forward=None)
        for signature in signatures:
            exec(f"def {signature}: return define(locals())", vars(module))
    with (
        installed(modules),
        mock.patch.object(torch.ops, "flash_attn_3", flash_stand_ins.FLASH3_OPERATORS),
    ):
        yield


def flash(form, *args, library="flash_attn.flash_attn_interface", **kwargs):
    return getattr(LIBRARY[library], f"flash_attn_{form}func")(*args, **kwargs)


def sage(form, *args, **kwargs):
    return getattr(LIBRARY["sageattention"], f"sageattn{form}")(*args, **kwargs)


def qkv(x):
    q = x.unflatten(-1, (2, -1))
    return q, q.cos(), q.sin()


def flat(x):
    return [y.flatten(0, 1) for y in qkv(x)]


def swapped(x):
    return [y.transpose(1, 2) for y in qkv(x)]


def edges(*values):
    return torch.tensor([0, *values], dtype=torch.int32)


def both(*values):
    return *[edges(*values)] * 2, TOKENS, TOKENS


def joined(x, text):
    return torch.cat([x, text], 1)


RELEASED = "flash_attn_3.flash_attn_interface"
MANY = 2, 2, 7, 13, 14, 20, 26
FLASH = {
    "plain": lambda x, t: flash("", *qkv(x), softmax_scale=0.3, deterministic=True),
    "a window and a cap": lambda x, t: flash("", *qkv(x), 0, 1, True, 2.0, window_size=(3, 9)),
    "packed": lambda x, t: flash("qkvpacked_", torch.stack(qkv(x), 2), 0.0, None, True),
    "one key head": lambda x, t: flash(
        "kvpacked_", qkv(x)[0], torch.stack(qkv(x)[1:], 2)[:, :, :, :1]
    ),
    "whole keys": lambda x, t: flash("", qkv(x)[0], *qkv(t)[1:]),
    "more keys, causal": lambda x, t: flash("", qkv(x)[0], *qkv(joined(t, x))[1:], causal=True),
    "fewer keys, causal": lambda x, t: flash("", qkv(x)[0], *qkv(x[:, 4:])[1:], causal=True),
    "text, causal": lambda x, t: flash("", *qkv(joined(x, t)), causal=True)[:, :TOKENS],
    "samples": lambda x, t: flash("varlen_", *flat(x), *both(13, 26), causal=True),
    "documents": lambda x, t: flash("varlen_", *flat(x), *both(*MANY), window_size=(2, 1)),
    "documents, then padding": lambda x, t: flash(
        "varlen_qkvpacked_", torch.stack(flat(x), 1), edges(*MANY[:-1], 23), TOKENS, causal=True
    ),
    "documents with text": lambda x, t: flash(
        "varlen_", *flat(joined(x, t)), *both(2, 14, 16, 20, 31, 32)
    ).unflatten(0, (2, -1))[:, :TOKENS],
    "keys of their own": lambda x, t: flash(
        "varlen_kvpacked_", flat(x)[0], torch.stack(flat(x)[1:], 1), edges(4, 9, 9, 26),
        edges(0, 12, 15, 26), TOKENS, TOKENS,
    ),
    "version 3": lambda x, t: flash("", *qkv(x), causal=True, library="flash_attn_interface"),
    "version 3, released": lambda x, t: flash("", *qkv(x), library=RELEASED),
    "version 3, older": lambda x, t: flash("varlen_", *flat(x), *both(*MANY), library=RELEASED)[0],
    "version 4": lambda x, t: flash(
        "", *qkv(x), window_size=(None, 2), library="flash_attn.cute.interface"
    )[0],
}  # fmt: skip


def _near(sample, head, row, key):
    return (row - key).abs() <= 2 + head + sample


def _flexed(x, text, score_mod=None, **options):
    groups = torch.arange(TOKENS) // 5
    mask = create_block_mask(
        lambda b, h, row, key: _near(b, h, row, key) & (groups[row] >= groups[key]),
        *(2, 2, TOKENS, TOKENS, "cpu", 4),
    )
    return flex_attention(*swapped(x), score_mod, mask, **options)


def _tilted(x, text):
    slopes = torch.tensor([0.1, 0.3])
    return _flexed(x, text, lambda s, b, h, row, key: s + slopes[h] * key).transpose(1, 2)


def _with_sums(x, text):
    out, more = _flexed(x, text, return_aux=AuxRequest(lse=True))
    return (out * more.lse[..., None].sigmoid()).transpose(1, 2)


def _with_document_sums(x, text):
    out, lse = varlen_attn(*flat(x), *both(*MANY[1:]), return_aux=VarlenRequest(lse=True))
    return out * lse.T[..., None].sigmoid()


@sw.split_by_heads
def _own(q, k, v, reach, head_range):
    assert q.data_ptr() and len(head_range) == q.shape[2]
    masks = [visible(q.shape[1], k.shape[1], window=(reach + 3 * head, 0)) for head in head_range]
    return dense_attention(q, k, v, attn_mask=torch.stack(masks))


class _Owner:
    @sw.split_by_heads
    def attend(self, query, key, value):
        assert query.data_ptr()
        return dense_attention(query, key, value)


def _by_tokens(x, text):
    ids = sw.whole(x).detach()[..., 0] > 0
    ids = torch.ones_like(x[..., 0], dtype=torch.bool) & ids
    mask = create_block_mask(lambda b, h, i, j: ids[b, i] == ids[b, j], 2, 1, TOKENS, TOKENS, "cpu")
    return flex_attention(*swapped(x), block_mask=mask).transpose(1, 2)


def _with_flashs_sums(x, text):
    out, lse = flash("", *qkv(x), library="flash_attn.cute.interface")
    return out * lse.mT[..., None].sigmoid()


_own_swapped = sw.split_by_heads(torch.nn.functional.scaled_dot_product_attention, heads_first=True)
OTHERS = {
    "a block mask": lambda x, t: _flexed(x, t).transpose(1, 2),
    "a score_mod too": _tilted,
    "a score_mod alone": lambda x, t: flex_attention(
        *swapped(joined(t, x)), lambda s, b, h, row, key: s.tanh() - (row - key).abs()
    ).transpose(1, 2)[:, TEXT:],
    "torch's documents": lambda x, t: varlen_attn(*flat(x), *both(*MANY[1:]), window_size=(-1, 0)),
    "one's own": lambda x, t: _own(*qkv(x), 1),
    "one's own, a method": lambda x, t: _Owner().attend(qkv(x)[0], value=qkv(x)[2], key=qkv(x)[1]),
    "a mask from the tokens": _by_tokens,
    "one's own, with text": lambda x, t: _own(*qkv(joined(x, t)), reach=2)[:, TEXT:],
    "one's own, heads first": lambda x, t: _own_swapped(*swapped(x), is_causal=True).transpose(
        1, 2
    ),
}
GATHERING = {
    "an option that is not split": lambda x, t: flash("", *qkv(x), alibi_slopes=torch.ones(2)),
    "flash's sums": _with_flashs_sums,
    "flex's sums": _with_sums,
    "the documents' sums": _with_document_sums,
    "a learned score": lambda x, t: _flexed(
        x, t, (lambda slopes: lambda s, b, h, row, key: s + slopes[h] * key)(t.mean((0, 1)))
    ).transpose(1, 2),
}


def _change(name, block, x, text):
    return (FLASH | OTHERS | GATHERING)[name](x, text).reshape(x.shape) * text.mean()


def _program(group, name, run=None, prepare=lambda model: None):
    uses_flash = name in FLASH or "option" in name or "flash" in name
    with stand_ins() if uses_flash else on_the_cpu(), gathers() as gathered:
        assert_same_step(group, model_of(partial(_change, name), run), prepare)
    return gathered


@pytest.mark.parametrize("name", FLASH | OTHERS | GATHERING)
def test_a_call_is_exact_and_split(ranks, name):
    assert bool(ranks(3).run(_program, name)[0]) == (name in GATHERING)


@pytest.mark.parametrize("name", ["documents", "a score_mod too", "one's own"])
def test_under_a_checkpoint(ranks, name):
    assert not ranks(2).run(_program, name, rerun)[0]


def _learned_biases(group):
    alive = []

    def change(block, x, text):
        bias = text.mean() * torch.ones(TOKENS, dtype=x.dtype)
        alive.append(weakref.ref(bias.untyped_storage()))
        return _flexed(x, text, lambda s, b, h, row, key: s + bias[key]).transpose(1, 2).flatten(2)

    with on_the_cpu():
        model = sw.parallelize(model_of(change), group)
        for _ in range(3):
            model(some_tokens()).sum().backward()
    gc.collect()
    assert sum(ref() is not None for ref in alive) <= 1


def test_a_call_that_runs_whole_keeps_no_tensor(ranks):
    ranks(2).run(_learned_biases)


def _other_heads(group):
    compiled = torch.compile(flex_attention, backend="aot_eager")
    for heads in 1, 2:

        def change(block, x, text, heads=heads):
            q = x.unflatten(-1, (heads, -1)).transpose(1, 2)
            attend = flex_attention if type(x) is torch.Tensor else compiled
            return attend(q, q.cos(), q.sin()).transpose(1, 2).flatten(2) * text.mean()

        with on_the_cpu():
            assert_same_step(group, model_of(change))


def test_one_compiled_flex_serves_two_models(ranks):
    ranks(2).run(_other_heads, timeout=300)


_MASK = {}
IN_ONE_GRAPH = {
    "flash": lambda x, t: flash("", *qkv(x), causal=True),
    "flash's documents": lambda x, t: flash("varlen_", *flat(x), *_MASK["edges"], causal=True),
    "torch's documents": lambda x, t: varlen_attn(*flat(x), *_MASK["edges"]),
    "flex": lambda x, t: flex_attention(
        *swapped(x), lambda s, b, h, row, key: s * _MASK["scales"][key], _MASK["blocks"]
    ).transpose(1, 2),
}


def _compiled(group, name, backend):
    def change(block, x, text):
        return IN_ONE_GRAPH[name](x, text).reshape(x.shape) * text.mean()

    _MASK["edges"], _MASK["scales"] = both(*MANY[1:]), torch.linspace(0, 2, TOKENS)
    _MASK["blocks"] = create_block_mask(_near, 2, 2, TOKENS, TOKENS, "cpu", 4)
    with stand_ins() if "flash" in name else on_the_cpu():
        assert_same_step(group, model_of(change), compiling(backend, fullgraph=True))


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in IN_ONE_GRAPH), ("flex", "inductor")]
)
def test_in_a_compiled_block(ranks, name, backend):
    ranks(2).run(_compiled, name, backend, timeout=300)


SAGE = {
    "heads first": lambda x: sage("", *swapped(x), is_causal=True, other=1).transpose(1, 2),
    "fp16": lambda x: sage("_qk_int8_pv_fp16_cuda", *qkv(x), "NHD", pv_accum_dtype="fp16"),
    "documents": lambda x: sage("_varlen", *flat(x), *both(*MANY)),
}


@torch.no_grad()
def _inferred(group, name):
    with stand_ins():
        model, x = model_of(lambda b, x, t: SAGE[name](x).reshape(x.shape)), some_tokens()
        expected = model(x)
        CALLS.clear()
        torch.testing.assert_close(sw.parallelize(model, group)(x), expected)
        assert "q" in inspect.signature(LIBRARY["sageattention"].sageattn).parameters
    return {(shape[2], option) for shape, option in CALLS}


@pytest.mark.parametrize("name", SAGE)
def test_sage_itself_does_a_ranks_heads(ranks, name):
    assert (
        ranks(2).run(_inferred, name)
        == [{(1, {"fp16": "fp16", "documents": "triton"}.get(name))}] * 2
    )


def _kernel_used(group):
    with stand_ins(), mock.patch.object(libraries.BY_NAME["flash3"], "run", side_effect=KeyError):
        model = sw.parallelize(model_of(partial(_change, "version 3")), group)
        with pytest.raises(KeyError):
            model(some_tokens())


def test_the_models_own_flash_does_the_work(ranks):
    ranks(2).run(_kernel_used)


def _implementation(group):
    from language_models import tiny, token_ids

    model, kernel = tiny("llama").bfloat16(), libraries.BY_NAME["flash3"]
    expected = model(token_ids(1, 24)).logits
    with stand_ins(), mock.patch.object(kernel, "run", wraps=kernel.run) as spy:
        sw.parallelize(model, group)(token_ids(1, 24))
        assert not spy.called
        model.config._attn_implementation = "flash_attention_3"
        torch.testing.assert_close(model(token_ids(1, 24)).logits, expected, atol=0.05, rtol=0.05)
        assert spy.called


def test_a_language_models_attn_implementation_is_its_kernel(ranks):
    pytest.importorskip("transformers")
    ranks(2).run(_implementation)


def _research(group, name, batch):
    torch.manual_seed(0)
    with on_the_cpu():
        reference = MODELS[name](16, 150, batch)
        model, inputs = sw.parallelize(copy.deepcopy(reference), group), reference.inputs()
        outputs = [module(*inputs) for module in (model, reference)]
        for out in outputs:
            (out * out.detach().cos()).mean().backward()
        sw.average_grads(model, group)
        grads = [[x.grad for x in module.parameters()] for module in (model, reference)]
        torch.testing.assert_close(*zip(outputs, grads, strict=True), rtol=1e-4, atol=1e-5)
        return sw.report(model, *inputs)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_research_code_needs_no_plan(ranks, name, batch):
    found = ranks(2).run(_research, name, batch)[0]
    assert found.share > 0.9, found
    assert sum(found.gathers.values()) == 2 * (name == "Self-Forcing"), found
