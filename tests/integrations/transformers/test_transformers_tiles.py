"""Checkpointed layers in tiles, with attention run once, against one process."""

import copy
import warnings
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from hybrid_models import HYBRIDS, hybrid  # noqa: E402
from language_models import (  # noqa: E402
    FAMILIES,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    linear_inputs,
    packed,
    padded,
    tiny,
)
from seqweave.attention import schedule  # noqa: E402
from seqweave.integrations.row_tiles import RowTiles  # noqa: E402
from test_transformers_trainer import as_torchrun  # noqa: E402

TILE = 8


@contextmanager
def small_tiles(strict=True):
    with (
        mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: TILE),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error" if strict else "default", "seqweave")
        yield


def checkpointed(model, group, is_reentrant=False, **options):
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    return sw.parallelize(model, group, **options)


def most_rows(model, inputs):
    """That any linear layer of the decoder is given at once, in either pass."""
    with linear_inputs() as seen:
        model(**inputs).loss.backward()
    model.zero_grad()
    seen.pop(model.get_output_embeddings().weight, None)
    return max(x.shape[:2].numel() for calls in seen.values() for x, _ in calls if x.dim() == 3)


@small_tiles()
def _family(group, family):
    make = partial(hybrid if family in HYBRIDS else tiny, family)
    reference = make()
    for is_reentrant, keeps in (False, True), (True, True), (False, False):
        model = checkpointed(make(), group, is_reentrant, keep_attention=keeps)
        assert_same_step(model, reference, group, padded(27))
    if family not in HYBRIDS:
        assert_same_step(model, reference, group, packed([4, 30, 7]))
    assert most_rows(model, labelled(1, 41)) <= TILE


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_tiles_give_one_process_result(ranks, family):
    ranks(2).run(_family, family)


def _forwards_of_attention(group, tokens, keeps):
    model = checkpointed(tiny(), group, keep_attention=keeps)
    with small_tiles(), mock.patch.object(schedule, "forward", wraps=schedule.forward) as forward:
        model(**labelled(1, tokens)).loss.backward()
    return forward.call_count


@pytest.mark.parametrize("tokens", [9, 41])
def test_attention_runs_once_unless_that_is_traded_for_memory(ranks, tokens):
    assert [ranks(2).run(_forwards_of_attention, tokens, x)[0] for x in (True, False)] == [2, 4]


@small_tiles()
def _dropout(group):
    """The gradient is the loss's own slope only if every run of a tile draws the same masks."""
    import peft

    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3
    )
    model = peft.get_peft_model(tiny("qwen3", attention_dropout=0.2), config).double()
    checkpointed(model, group)
    weights = [x for x in model.parameters() if x.requires_grad]

    def loss(seed=0):
        torch.manual_seed(seed)
        return model(**labelled(1, 33)).loss

    (first := loss()).backward()
    assert torch.equal(*sw.all_gather(torch.rand(1), 0, group)) and first != loss(1)
    sw.average_grads(model, group)
    for weight in weights:
        weight.data += 1e-3 * weight.grad
    slope = sum(x.grad.square().sum() for x in weights)
    torch.testing.assert_close((loss() - first).double() / 1e-3, slope, rtol=0.05, atol=0)


def test_lora_and_dropout(ranks):
    pytest.importorskip("peft")
    ranks(2).run(_dropout)


def _wrapped(world, wrapper):
    """The data ranks have different counts of tiles."""
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "sequence"))
    reference, everyone = tiny("qwen3"), DeviceMesh.from_group(world, "cpu")
    model = run = checkpointed(copy.deepcopy(reference), mesh["sequence"])
    layers = list(model.model.layers)
    if wrapper == "ddp":
        run = DistributedDataParallel(model)
    else:
        inner = [layer.mlp for layer in layers] if wrapper == "fsdp inside" else []
        for module in *inner, *layers, [model.model.norm, model.lm_head], model:
            fully_shard(module, mesh=everyone)
    batches = labelled(1, 21), labelled(1, 70, seed=1)
    with small_tiles(strict=wrapper != "fsdp inside"):
        for _ in range(2):
            run(**batches[mesh["data"].get_local_rank()]).loss.backward()
            (sum(reference(**batch).loss for batch in batches) / 2).backward()
            assert_same_gradients(model, reference)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp inside"])
def test_under_data_parallelism(ranks, wrapper):
    ranks(4).run(_wrapped, wrapper)


def _sharded_by_transformers(world, folder, settings):
    """Those layers hold collectives, and the ranks have different counts of tiles."""
    from transformers.distributed import DistributedConfig

    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("sequence", "tensor"))
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    with as_torchrun(world):
        model, reference = load(distributed_config=DistributedConfig(**settings)).train(), load()
    checkpointed(model, mesh["sequence"] if "tp_size" in settings else world)
    with small_tiles(strict=False), pytest.warns(match="on all of a rank's tokens at once"):
        losses = [one(**labelled(1, 33)).loss for one in (model, reference)]
        assert_close(*losses)
        sum(losses).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    "settings", [{"fsdp_size": 2, "tp_size": 2}, {"fsdp_size": 4, "ep_size": 2}]
)
def test_under_tensor_and_expert_parallelism(ranks, tmp_path, settings):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    tiny("qwen3_moe", vocab_size=64, **experts).save_pretrained(tmp_path)
    ranks(4).run(_sharded_by_transformers, tmp_path, settings)


class _Products(TorchDispatchMode):
    flop = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.flop += args[0].numel() * args[1].shape[1]
        return func(*args, **kwargs or {})


@small_tiles()
def _products(group, family):
    def count(tile):
        model = checkpointed(tiny(family), group, keep_attention=False)
        with (
            mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: tile),
            _Products() as counter,
        ):
            model(**labelled(1, 2000)).loss.backward()
        return counter.flop

    return count(400) / count(1000)


@pytest.mark.parametrize(("family", "most"), [("llama", 1.01), ("qwen3", 1.1)])
def test_tiles_repeat_only_the_products_that_are_read(ranks, family, most):
    """Qwen3's norms read q and k in backward. The samples add a little to both."""
    assert 1 < ranks(2).run(_products, family)[0] < most


READERS = {
    "with a gradient": lambda early, last, x: last(x * early),
    "in a comparison": lambda early, last, x: last(torch.where(early > 5, 0, x)),
    "in a branch": lambda early, last, x: last(x + early if x.abs().max() > 9 else x),
    "detached": lambda early, last, x: last(x + early.data),
    "through a buffer": lambda early, last, x: last(_filled(early) + x),
    "by backward's mask": lambda early, last, x: (y := last(x)).masked_fill(y > 5, 5),
    "after a write": lambda early, last, x: last(x).relu_(),
}


@torch.no_grad()
def _filled(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    buffer[:] = x
    return buffer


@pytest.mark.parametrize("name", READERS)
def test_no_product_that_is_read_is_skipped(name):
    """The first rows, which are the sample, are too small to show any of it by their values."""
    torch.manual_seed(0)
    early, last = both = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2)).double()
    x = (torch.randn(2, 28, 4).double() * torch.arange(28)[:, None]).requires_grad_()

    def run(_, parts):
        return [READERS[name](early(*parts), last, *parts)]

    with small_tiles():
        (tiled,) = RowTiles(both, x).apply(run, [x])
    plain = torch.cat([run(None, [part])[0] for part in x.split(TILE // 2, 1)], 1)
    ours, theirs = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, *both.parameters()], allow_unused=True)]
        for y in (tiled, plain)
    )
    torch.testing.assert_close(ours, theirs)


@small_tiles()
def _without_gradients(group):
    model, reference = checkpointed(tiny("mixtral"), group), tiny("mixtral")
    for trains, context in (True, torch.no_grad), (False, torch.inference_mode):
        with context(), linear_inputs() as seen:
            ours = model.train(trains)(**padded(27))
        assert_close(ours.loss, reference(**padded(27)).loss)
        calls = seen[model.model.layers[1].self_attn.o_proj.weight]
        assert max(x.shape[:2].numel() for x, _ in calls) <= TILE


def test_a_forward_without_gradients_runs_in_tiles_too(ranks):
    ranks(2).run(_without_gradients)


@small_tiles()
def _other_weights_or_a_graph(group):
    def gradients(one):
        others = {name: torch.nn.Parameter(x * 1.5) for name, x in one.named_parameters()}
        loss = torch.func.functional_call(one, others, (), labelled(1, 41)).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*others.values()])])

    model = checkpointed(tiny(), group)
    assert_close(sw.all_reduce(gradients(model.eval()), group, op="mean"), gradients(tiny()))
    with pytest.raises(RuntimeError, match="not its own in the forward"), sw.fail_together(group):
        gradients(model.train())
    with pytest.raises(RuntimeError, match="no second derivative"), sw.fail_together(group):
        torch.autograd.grad(
            model(**labelled(1, 41)).loss, model.model.norm.weight, create_graph=True
        )


def test_swapped_weights_and_second_derivatives_are_exact_or_refused(ranks):
    ranks(2).run(_other_weights_or_a_graph)


def _fsdp1(group):
    for keeps_parameters in False, True:
        model, reference = checkpointed(tiny(), group), tiny()
        options = {"device_id": torch.device("cpu"), "use_orig_params": keeps_parameters}
        wrapped = FullyShardedDataParallel(model, group, **options)
        with small_tiles(strict=False), pytest.warns(match="as under FSDP1"):
            for one in wrapped, reference:
                one(**labelled(1, 41)).loss.backward()
                torch.optim.SGD(one.parameters(), 1.0).step()
        with FullyShardedDataParallel.summon_full_params(wrapped):
            for name, weight in reference.named_parameters():
                assert_close(attrgetter(name)(model), weight)


def test_fsdp1_takes_no_tiles(ranks):
    ranks(2).run(_fsdp1)


@small_tiles()
def _selective(group):
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model = sw.parallelize(tiny(), group)
    model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": keep})
    for _ in range(2):
        assert_same_step(model, tiny(), group, labelled(1, 41))


def test_selective_checkpointing(ranks):
    ranks(2).run(_selective)


@small_tiles()
def _other_ways(group):
    model, reference = sw.parallelize(tiny(), group), tiny()
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(layer)
    assert_same_step(model, reference, group, padded(27))
    assert most_rows(model, labelled(1, 41)) <= TILE

    model = checkpointed(tiny(), group)
    model.activation_checkpointing_enable(offload=True)
    for one in model, reference:
        one.model.layers[0].register_forward_hook(lambda *call: call[-1].flip(1))
        one.model.layers[1].mlp.up_proj.weight.register_hook(lambda grad: grad / grad.norm())
        output = one(**labelled(1, 41), output_hidden_states=True)
        loss = output.loss + output.hidden_states[1].square().mean() + one(**padded(27)).loss
        loss.backward(retain_graph=True)
        loss.backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)
    assert_same_step(*map(copy.deepcopy, (model, reference)), group, padded(27))


def test_torchs_wrapper_offloading_hooks_on_layers_and_several_passes(ranks):
    ranks(2).run(_other_ways)


def _untiled(group):
    model, reference = checkpointed(tiny(), group), tiny()
    for one in model, reference:
        one.model.layers[0].mlp.register_forward_hook(lambda *call: call[-1].flip(1))
    with small_tiles(strict=False), warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            assert_same_step(model, reference, group, labelled(1, 41))
    return [str(x.message) for x in said if "seqweave" in str(x.message)]


def test_a_layer_that_cannot_be_tiled_says_so_once(ranks):
    (message,) = ranks(2).run(_untiled)[0]
    assert "LlamaDecoderLayer on all of a rank's tokens" in message and "LlamaMLP" in message


def _errors_in_bf16(group, autocasts):
    def gradients(model, tile):
        with (
            mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: tile or 400),
            torch.autocast("cpu", enabled=autocasts and tile is not None),
        ):
            model(**labelled(1, 400)).loss.backward()
        sw.average_grads(model, group)
        return torch.cat([x.grad.float().flatten() for x in model.parameters()])

    exact = gradients(tiny().bfloat16().float(), None)
    dtype = torch.float32 if autocasts else torch.bfloat16
    models = (checkpointed(tiny().bfloat16().to(dtype), group) for _ in range(2))
    return [float((gradients(*x) - exact).norm()) for x in zip(models, (4, 400), strict=True)]


@pytest.mark.parametrize("autocasts", [False, True])
def test_many_tiles_lose_no_bits_in_bf16(ranks, autocasts):
    tiled, untiled = ranks(2).run(_errors_in_bf16, autocasts)[0]
    assert tiled < 1.05 * untiled
