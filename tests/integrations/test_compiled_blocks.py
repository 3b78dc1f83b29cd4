"""Split blocks under torch.compile, which needs no patch of torch."""

import sys
import warnings
from functools import partial
from types import FunctionType, MethodType

import pytest
import torch
import torch.nn.functional as F
from test_exactness import (
    ALIASES,
    BACKWARDS,
    BIASES,
    STRIDES,
    TEXT,
    assert_same_step,
    attended,
    mixed,
    model_of,
    reenter,
    rerun,
    some_tokens,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import seqweave as sw
from seqweave.integrations.diffusers import Plan


def compiling(backend="aot_eager", **options):
    def prepare(model):
        if "_seqweave" in vars(model):
            torch.compiler.reset()
            for block in model.blocks:
                block.compile(backend=backend, **options)

    return prepare


def _late_write(block, x, text):
    every_other = x[:, ::2]
    x.mul_(2)
    return x + every_other.mean(1, True)


class _Clips(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.05, 0.05).flip(1)


IN_ONE_GRAPH = {
    "attention": lambda b, x, t: attended(x),
    "text beside tokens": lambda b, x, t: attended(torch.cat((t, x), 1))[:, TEXT:],
    "whole keys": lambda b, x, t: F.scaled_dot_product_attention(x, t, t),
    "gathers and sums": lambda b, x, t: mixed(x),
    "a checkpoint": lambda b, x, t: rerun(lambda y: attended(mixed(y)), x),
    "a write after a gathered view": _late_write,
    "a write to a slice": ALIASES["a slice that splits its channels"],
    "a Function that clips": lambda b, x, t: _Clips.apply(x) * _Clips.apply(t).mean(1, True),
}
WITH_BREAKS = {
    "a branch on values": lambda b, x, t: x * (2 if x[:, -1].sum() > 0 else 3) * t.mean(),
    "a causal bias": lambda b, x, t: BIASES["upper left"](b, x, t) * t.mean(),
    "strides": STRIDES["a shift"],
    "a hook": BACKWARDS["a hook that takes a norm"],
    "a hook on a whole tensor": BACKWARDS["a hook on a whole tensor"],
}


def _program(group, name):
    warnings.simplefilter("ignore")
    model = model_of((IN_ONE_GRAPH | WITH_BREAKS)[name])
    assert_same_step(group, model, compiling(fullgraph=name in IN_ONE_GRAPH))


@pytest.mark.parametrize("name", IN_ONE_GRAPH | WITH_BREAKS)
def test_a_compiled_block_gets_one_process_result(ranks, name):
    ranks(2).run(_program, name)


def _reentrant(group):
    assert_same_step(group, model_of(IN_ONE_GRAPH["attention"], reenter), compiling(fullgraph=True))


def test_a_reentrant_checkpoint_round_compiled_blocks(ranks):
    ranks(2).run(_reentrant)


@torch.compiler.disable
def _double(x):
    x.mul_(2)


def _view_written_outside(block, x, text):
    _double(x[..., :4])
    return x * text.mean()


def _base_written_later(block, x, text):
    heads = x.view(2, -1, 2, 4)
    torch._dynamo.graph_break()
    x += 1
    return heads.flatten(2) * text.mean()


def _aliases_at_a_break(group, change):
    model, reference = sw.parallelize(model_of(change), group), model_of(change)
    compiling()(model)
    with torch.no_grad():
        torch.testing.assert_close(model(some_tokens()), reference(some_tokens()))
    with pytest.raises(Exception, match="cannot follow in training"):
        model(some_tokens())


@pytest.mark.parametrize("change", [_view_written_outside, _base_written_later])
def test_a_write_to_aliases_at_a_graph_break_is_exact_or_refused(ranks, change):
    ranks(2).run(_aliases_at_a_break, change)


def _inductor(group):
    model = model_of(lambda b, x, t: attended(torch.cat((t, x), 1))[:, TEXT:] + x.mean(1, True))
    assert_same_step(group, model, compiling("inductor", fullgraph=True))


def test_inductor_on_uneven_shards(ranks):
    ranks(2).run(_inductor, timeout=300)


@torch.no_grad()
def _lengths(group):
    reference, model = (model_of(IN_ONE_GRAPH["text beside tokens"]) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    compiling(counter, fullgraph=True)(sw.parallelize(model, group))
    for length in range(20, 32):
        torch.testing.assert_close(model(some_tokens(length)), reference(some_tokens(length)))
    return counter.frame_count


def test_new_lengths_share_a_graph(ranks):
    """The first block is given the whole and the second a shard. Each starts with a static one."""
    assert max(ranks(2).run(_lengths)) <= (5 if torch.__version__ < "2.13" else 4)


@torch.inference_mode()
def _write_to_an_input(group):
    models = [model_of(lambda b, x, t: x, lambda block, x, t: block(x, t) + x) for _ in range(2)]
    for model in models:
        for block in model.blocks:
            block.inner.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    compiling(fullgraph=True)(sw.parallelize(models[0], group))
    torch.testing.assert_close(*(model(some_tokens()) for model in models))


def test_a_compiled_write_reaches_the_callers_tensor_in_inference_mode(ranks):
    ranks(2).run(_write_to_an_input)


class _Gate(nn.Module):
    def forward(self, x, gate):
        assert type(x) is torch.Tensor
        return x.sin() * gate


def _rowwise(group):
    def prepare(model):
        model(some_tokens())
        compiling(fullgraph=True)(model)

    model = model_of(lambda b, x, t: b.gate(x, t.mean(1, True)))
    for block in model.blocks:
        block.gate = _Gate()
    assert_same_step(group, model, prepare, plan=Plan(rowwise=["blocks.*.gate"]))


def test_a_rowwise_module_stays_in_the_graph_once_it_is_proved(ranks):
    ranks(2).run(_rowwise)


def _is_ours(value, depth=2):
    """Also what is wrapped round something of ours, or holds it."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__")).startswith("seqweave")
    kind = value if issubclass(type(value), type) else type(value)
    if str(type.__getattribute__(kind, "__module__")).startswith("seqweave"):
        return True
    inner = ()
    if type(value) in (tuple, list, set, frozenset):
        inner = value
    elif type(value) in (classmethod, staticmethod, property, partial, MethodType):
        inner = [getattr(value, name, None) for name in ("__func__", "func", "fget", "fset")]
    return depth > 0 and any(_is_ours(x, depth - 1) for x in inner)


def _our_names_in_torch():
    found = []
    for path, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if path.split(".")[0] == "torch" else ():
            members = vars(value).items() if issubclass(type(value), type) else ()
            found += [f"{path}.{name}"] * _is_ours(value)
            found += [f"{path}.{name}.{key}" for key, x in members if _is_ours(x)]
    return found


def _split_and_compiled(group):
    assert_same_step(group, model_of(IN_ONE_GRAPH["a checkpoint"]), compiling(fullgraph=True))
    names = _our_names_in_torch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd.Function, "apply", classmethod(sw.whole))
        assert "torch.autograd.Function.apply" in _our_names_in_torch()
    return names


def test_no_name_in_torch_is_ours(ranks):
    assert ranks(2).run(_split_and_compiled) == [[], []]
