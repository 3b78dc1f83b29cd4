"""What is split, what is not, and how a user hears of it."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_exactness import attended
from torch import nn

import seqweave as sw
from benchmarks.census.compare import compare
from seqweave.integrations.general import report

WIDTH = 16


@torch.library.custom_op("seqweave_tests::attention", mutates_args=())
def _opaque(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v).contiguous()


def _with(kernel):
    def attend(x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return kernel(heads, heads.cos(), heads.sin()).transpose(1, 2).flatten(2)

    return attend


CHANGES = {
    "sdpa": attended,
    "an operator": _with(_opaque),
    "declared": _with(sw.split_by_heads(_opaque, heads_first=True)),
    "gathered by hand": lambda x: attended(sw.whole(x)),
}


class Block(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.linear, self.change = nn.Linear(WIDTH, WIDTH), change

    def forward(self, x):
        return x + self.change(self.linear(x))


def stack(change):
    torch.manual_seed(0)
    return nn.Sequential(Block(change), Block(change))


@torch.no_grad()
def _warnings(group, name):
    model = sw.parallelize(stack(CHANGES[name]), group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in 8, 3000, 3000:
            model(torch.ones(1, tokens, WIDTH))
    return [str(x.message) for x in caught], sw.report(model, torch.ones(1, 100, WIDTH))


@pytest.mark.parametrize("name", CHANGES)
def test_one_warning_names_the_line_that_runs_whole(ranks, name):
    linear, attention = 2 * 2 * 100 * WIDTH**2, 2 * 4 * 100**2 * WIDTH
    for messages, found in ranks(2).run(_warnings, name):
        assert found.total == linear + attention
        if name in ("sdpa", "declared"):
            assert (messages, found.share, found.speed_up, found.gathers) == ([], 1, 2, {})
            continue
        (message,), (line,) = messages, found.whole
        assert line in message and "split_by_heads" in message and "tests/integrations" in line
        assert found.split == linear and found.speed_up < 1.05
        assert ("gather: 2 x " in repr(found)) == (name == "an operator")


@torch.no_grad()
def _with_compiled_forwards(group, is_late):
    model = stack(attended)
    for step in (0, 1) if is_late else (1, 0):
        if step == 0:
            sw.parallelize(model, group)
        for block in model if step else ():
            block.forward = torch.compile(block.forward, backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave")
        with mock.patch.object(report, "LEAST_WORK", 0):
            model(torch.ones(1, 30, WIDTH))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_graphs_rows_are_not_taken_for_whole_work(ranks, is_late):
    ranks(2).run(_with_compiled_forwards, is_late)


class _Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = stack(attended)
        self.heads = nn.ModuleDict({"depth": nn.Sequential(nn.Linear(WIDTH, 1))})

    def forward(self, x):
        return self.heads["depth"](self.second(self.first(x)))


class _Streams(nn.Module):
    """Its block takes the text first."""

    def __init__(self, is_block=False):
        super().__init__()
        self.inner = stack(torch.sin)[0].linear if is_block else nn.ModuleList([_Streams(True)])

    def forward(self, text, x):
        if isinstance(self.inner, nn.ModuleList):
            return self.inner[0](text, x)
        return self.inner(x) + text.mean(1, True)


def _shares(group):
    text, x = torch.ones(1, 4, WIDTH), torch.ones(1, 40, WIDTH)
    assert sw.report(sw.parallelize(_Headed(), group), x).share == 1
    assert sw.report(sw.parallelize(_Streams(), group), text, x).share == 1


def test_the_cut_finds_the_bulk_of_the_work(ranks):
    ranks(2).run(_shares)


def test_a_model_that_is_not_split_has_no_report():
    with pytest.raises(ValueError, match="that parallelize has split"):
        sw.report(stack(attended), torch.ones(1, 8, WIDTH))


def _flux(group, text):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes)
    inputs = torch.randn(2, 131, 4), torch.randn(2, text, 8), torch.randn(2, 8), torch.rand(2)
    inputs += torch.rand(131, 3), torch.rand(text, 3)
    finding = compare(model, lambda model: model(*inputs).sample, group)
    seen = []
    last = model.transformer_blocks[-1].ff_context
    last.register_forward_pre_hook(lambda _, args: seen.append(type(args[0]).__name__))
    sw.parallelize(model, group)(*inputs)
    return finding, seen


@pytest.mark.parametrize(("text", "kind"), [(9, "Tensor"), (67, "Sharded")])
def test_long_text_is_cut_too(ranks, text, kind):
    pytest.importorskip("diffusers")
    finding, seen = ranks(3).run(_flux, text)[0]
    assert (finding.verdict, finding.detail) == ("split", "")
    assert seen == [kind]


def _in_float8(x):
    rows = x.flatten(0, 1)
    scales = rows.abs().amax(1, keepdim=True) / 400
    weight = torch.eye(WIDTH).roll(1, 0).to(torch.float8_e4m3fn).T
    small = (rows / scales).to(torch.float8_e4m3fn)
    out = torch._scaled_mm(small, weight, scales, torch.ones(1, WIDTH), out_dtype=torch.float32)
    return out.view(x.shape)


@torch.no_grad()
def _quantized(group):
    model, x = stack(_in_float8), torch.randn(2, 21, WIDTH)
    expected = model(x)
    torch.testing.assert_close(sw.parallelize(model, group)(x), expected)
    return sw.report(model, x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="on a CPU it takes one scale for all rows")
def test_scaled_products_run_on_a_ranks_rows(ranks):
    found = ranks(2).run(_quantized)[0]
    assert found.share == 1 and not found.gathers
