"""Quantized linears give one process's values, and no rank gathers their tokens."""

import sys
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype

import seqweave as sw
from benchmarks.census.compare import gathers
from seqweave.integrations.diffusers import Plan
from seqweave.sharded import SequenceGroup, cut_evenly
from seqweave.sharded import ranks as exchanges

WIDTH, TOKENS = 64, 37

# On some CPUs its import would ask the Hub for a kernel, if it could import that package.
with pytest.MonkeyPatch.context() as patch, suppress(ImportError):
    patch.setitem(sys.modules, "kernels", None)
    import bitsandbytes


def _bitsandbytes(model, run, kind, **options):
    for parent in list(model.modules()):
        for name, old in list(parent.named_children()):
            if type(old) is nn.Linear:
                sizes = old.in_features, old.out_features, old.bias is not None
                new = getattr(bitsandbytes.nn, kind)(*sizes, **options)
                new.load_state_dict(old.state_dict())
                setattr(parent, name, new.to("cpu"))


def _quanto(model, run, weights, activations=None, streamline=True):
    from optimum import quanto

    quanto.quantize(model, weights=weights, activations=activations)
    if activations:
        with torch.no_grad(), quanto.Calibration(streamline=streamline):
            run()
    quanto.freeze(model)


def _torchao(model, run, config, granularity=None):
    from torchao import quantization

    options = {"granularity": getattr(quantization, granularity)()} if granularity else {}
    if granularity == "PerRow":  # It quantizes only bf16, whose rounding would hide an error.
        model.bfloat16()
    # It asks for a GPU, although its operators run on the CPU too.
    with mock.patch.object(quantization.quant_api, "_check_hardware_support"):
        quantization.quantize_(model, getattr(quantization, config)(**options))
    model.float()


_int8 = partial(_bitsandbytes, kind="Linear8bitLt", has_fp16_weights=False)
_dynamic_int8 = partial(_torchao, config="Int8DynamicActivationInt8WeightConfig")
_dynamic_fp8 = partial(_torchao, config="Float8DynamicActivationFloat8WeightConfig")
QUANTIZERS = {
    "bitsandbytes nf4": partial(_bitsandbytes, kind="Linear4bit", quant_type="nf4"),
    "bitsandbytes int8": _int8,
    # So low that the ranks' own tokens would give them different columns.
    "bitsandbytes outliers": partial(_int8, threshold=2.5),
    "optimum.quanto int8": partial(_quanto, weights="qint8"),
    "optimum.quanto activations": partial(_quanto, weights="qint8", activations="qint8"),
    "torchao int8": partial(_torchao, config="Int8WeightOnlyConfig"),
    "torchao fp8": partial(_torchao, config="Float8WeightOnlyConfig"),
    "torchao dynamic int8": _dynamic_int8,
    "torchao dynamic int8 by tensor": partial(_dynamic_int8, granularity="PerTensor"),
    "torchao dynamic fp8": partial(_dynamic_fp8, granularity="PerRow"),
    "torchao dynamic fp8 by tensor": partial(_dynamic_fp8, granularity="PerTensor"),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q_proj, self.o_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.q_proj(self.norm(x)).unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return x + self.o_proj(mixed.transpose(1, 2).flatten(2))


def _blocks(tokens=TOKENS, batch=2):
    model, x = nn.Sequential(Block(), Block()), torch.randn(batch, tokens, WIDTH)
    x[0, -1, 3] = 9
    return model, model, lambda: model(x)


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    # With one layer, a value that rounds to another step changes no other token.
    config = LlamaConfig(vocab_size=96, num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = LlamaForCausalLM(config), torch.randint(96, (2, TOKENS))
    return model, model.model.layers, lambda: model(input_ids=ids).logits


def _llama_with_its_head():
    model, _, run = _llama()
    return model, model, run


def _built(build, name, with_lora=False):
    """Twice for two models, since a copy of a quantized weight may share its state."""
    torch.manual_seed(0)
    model, part, run = build()
    QUANTIZERS[name](part, run)
    model.requires_grad_(False)
    if with_lora:
        for layer in [x for x in part.modules() if hasattr(x, "q_proj")]:
            layer.q_proj, layer.o_proj = LoRA(layer.q_proj), LoRA(layer.o_proj)
    return model, run


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@contextmanager
def _at_most_the_output_gathered():
    spy = mock.patch.object(exchanges, "all_gather", wraps=exchanges.all_gather)
    with gathers() as names, spy as gather:
        yield
    assert not names
    # A scale for all tokens is one number from each rank.
    assert sum(call.args[0].numel() > 1 for call in gather.call_args_list) <= 1


def _assert_alike(got, expected):
    """Attention rounds differently, and that may take a few tokens to another quantized step."""
    errors = (got - expected).abs().amax(-1) / expected.abs().max()
    assert (errors > 1e-5).float().mean() < 0.1 and errors.max() < 0.03, errors


def _infer(group, build, name):
    (reference, expected), (model, run) = _built(build, name), _built(build, name)
    reference.eval()
    sw.parallelize(model.eval(), group)
    for mode in torch.no_grad, torch.no_grad, torch.inference_mode:  # The second follows recipes.
        with mode(), _at_most_the_output_gathered():
            _assert_alike(run(), expected())


def _train(group, build, name):
    (reference, expected), (model, run) = _built(build, name, True), _built(build, name, True)
    sw.parallelize(model, group)
    # On a CPU, LLM.int8 takes a GPU's training path only in evaluation mode.
    for training in (True, False) if name.endswith("outliers") else (True,):
        outputs = []
        for each, forward in (reference, expected), (model, run):
            each.train(training).zero_grad()
            with _at_most_the_output_gathered():
                outputs.append(y := forward())
                y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape))
        _assert_alike(outputs[1], outputs[0])
        sw.average_grads(model, group)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            if theirs.requires_grad:
                assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def _needs(name, build=_blocks):
    pytest.importorskip(name.split()[0])
    if build is not _blocks:
        pytest.importorskip("transformers")


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("build", [_blocks, _llama])
def test_inference(ranks, build, name):
    _needs(name, build)
    ranks(2).run(_infer, build, name)


# torchao's dynamic activations pass no gradient, even in one process.
@pytest.mark.parametrize("name", [x for x in QUANTIZERS if "dynamic" not in x])
@pytest.mark.parametrize("build", [_blocks, _llama])
def test_gradients_reach_lora_through_frozen_weights(ranks, build, name):
    _needs(name, build)
    ranks(2).run(_train, build, name)


def test_a_heads_outlier_columns_come_from_all_tokens(ranks):
    _needs("bitsandbytes", _llama)
    ranks(2).run(_infer, _llama_with_its_head, "bitsandbytes outliers")


@torch.no_grad()
def _few_tokens(group):
    build = partial(_blocks, tokens=3, batch=1)
    (reference, expected), (model, run) = (_built(build, "bitsandbytes outliers") for _ in "ab")
    reference.eval()
    sw.parallelize(model.eval(), group)
    torch.testing.assert_close(run(), expected())


def test_a_rank_with_one_row_is_exact(ranks):
    _needs("bitsandbytes")
    ranks(2).run(_few_tokens)


@torch.no_grad()
def _called_rowwise(group):
    model, run = _built(_blocks, "bitsandbytes outliers")
    sw.parallelize(model.eval(), group, plan=Plan(rowwise=["1.q_proj"]))
    with pytest.raises(ValueError, match="rowwise, but it mixes tokens"):
        run()


def test_a_plan_cannot_give_outlier_columns_plain_rows(ranks):
    _needs("bitsandbytes")
    ranks(2).run(_called_rowwise)


@torch.no_grad()
def _quantized_outputs(group):
    torch.manual_seed(0)
    model, layers, run = _llama()
    _quanto(layers, run, "qint8", "qint8", streamline=False)
    sw.parallelize(model.eval(), group)
    with pytest.raises(ValueError, match="stock layers cannot take"):
        run()


def test_stock_layers_refuse_quantized_activations(ranks):
    _needs("optimum.quanto", _llama)
    ranks(2).run(_quantized_outputs)


@torch.no_grad()
def _torchs_products(group):
    torch.manual_seed(0)
    weight, scales = torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), torch.rand(WIDTH)
    packed = torch._convert_weight_to_int4pack_for_cpu(weight.int() % 16, 1)
    groups = torch.rand(2, WIDTH, 2)
    products = (
        lambda x: torch._int_mm(x.to(torch.int8), weight),
        lambda x: out_dtype(torch.ops.aten.mm.default, torch.int32, x.to(torch.int8), weight),
        lambda x: torch._weight_int8pack_mm(x, weight, scales),
        lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 32, groups),
    )
    x = 9 * torch.randn(TOKENS, WIDTH)
    rows = cut_evenly(x, 0, SequenceGroup(group, True, {}))
    for product in products:
        with _at_most_the_output_gathered():
            torch.testing.assert_close(sw.whole(product(rows)), product(x))


def test_torchs_own_quantized_products(ranks):
    ranks(2).run(_torchs_products)
