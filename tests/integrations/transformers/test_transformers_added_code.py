"""Hooks, replaced forwards and added modules against one process, whenever they are added."""

import copy
import warnings
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

transformers = pytest.importorskip("transformers")

import seqweave as sw  # noqa: E402
from hybrid_models import hybrid  # noqa: E402
from language_models import (  # noqa: E402
    Before,
    assert_same_gradients,
    assert_same_step,
    labelled,
    linear_inputs,
    packed,
    padded,
    pair,
    tiny,
    tiny_config,
    token_ids,
)

ZIGZAG = 203
cheap_tokens = mock.patch("seqweave.integrations.transformers.layout._ELEMENTWISE_COST", 0)
LAYER, MLP, ATTENTION = "model.layers.0", "model.layers.0.mlp", "model.layers.1.self_attn"


def indices(x):
    return torch.arange(x.shape[1], dtype=x.dtype)[:, None]


def steered(x):
    return torch.cat([x[:, :-1], x[:, -1:] + 3], 1)


def steered_in_place(x):
    x[:, -2] += 3


def by_length(x):
    return x * (x.shape[1] / 8) ** 0.5


def eight_back(x):
    return x + x.roll(8, 1)


def by_index(x):
    return x * (1 + indices(x) / 64)


def after(name, change):
    def hook(module, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return lambda model: model.get_submodule(name).register_forward_hook(hook)


def before(name, change):
    def hook(module, args):
        return change(args[0]), *args[1:]

    return lambda model: model.get_submodule(name).register_forward_pre_hook(hook)


def wrapped(name, change):
    def add(model):
        module = model.get_submodule(name)
        forward = module.forward
        module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))

    return add


def inserted(name, change):
    return lambda model: model.set_submodule(name, Before(model.get_submodule(name), change))


class Gated(nn.Module):
    """Its gate starts at zero, so only the gate's gradient shows the index."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(24))

    def forward(self, x):
        return x + self.gate * indices(x)


def subclassed_attention(model):
    class Scaled(type(model.get_submodule(ATTENTION))):
        def forward(self, hidden_states, **kwargs):
            return super().forward(by_index(hidden_states), **kwargs)

    model.get_submodule(ATTENTION).__class__ = Scaled


def class_patch(model):
    """It is taken back when the test ends, and only a marked module feels it."""
    vars(model.get_submodule(MLP))["is_marked"] = True
    kind = type(model.get_submodule(MLP))
    stock = kind.forward

    def forward(self, x):
        return stock(self, eight_back(x) if hasattr(self, "is_marked") else x)

    return mock.patch.object(kind, "forward", forward)


def global_hook(model):
    own = set(model.modules())

    def hook(module, args, output):
        return by_index(output) if module in own and isinstance(module, nn.Linear) else None

    return nn.modules.module.register_module_forward_hook(hook)


def backward_hook(model):
    def clip(module, grads, _):
        return (by_index(grads[0]) / (1 + grads[0].norm()),)

    return model.get_submodule(MLP).register_full_backward_hook(clip)


def gradient_hook(model):
    def hook(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda grad: by_index(grad).clamp(-1e-3, 1e-3))

    return model.get_submodule(MLP).register_forward_hook(hook)


def weight_hooks(model):
    for weight in model.parameters():
        weight.register_hook(lambda grad: grad / (1 + 10 * grad.norm()))


PROGRAMS = {
    "a hook that steers the last token": after(LAYER, steered),
    "a hook that steers in place": after(LAYER, steered_in_place),
    "an adapter that steers the last token": inserted(MLP, steered),
    "a replaced forward": wrapped(MLP, steered),
    "a scale by the length": wrapped(LAYER, by_length),
    "a read 8 tokens back": before(MLP, eight_back),
    "a scale by the index": after("model.embed_tokens", by_index),
    "weights that start at zero": lambda model: inserted(MLP, Gated())(model),
    "logits changed by their index": after("lm_head", by_index),
    "a subclass of attention": subclassed_attention,
    "a forward replaced on the class": class_patch,
    "a global hook": global_hook,
    "a backward hook": backward_hook,
    "a gradient hook": gradient_hook,
    "hooks on the weights": weight_hooks,
}


def assert_exact(group, add, make=tiny, is_added_first=False, lengths=(11, ZIGZAG)):
    model, reference = make(), make()
    with ExitStack() as stack, cheap_tokens:
        if not is_added_first:
            sw.parallelize(model, group)(**labelled(1, 5))
        for one in model, reference:
            if (undo := add(one)) is not None:
                stack.enter_context(undo)
        if is_added_first:
            sw.parallelize(model, group)
        assert_same_step(model, reference, group, padded(lengths[0]))
        assert_same_step(model, reference, group, {"input_ids": token_ids(1, 9)}, output="logits")
        for one in model, reference:
            one.gradient_checkpointing_enable({"use_reentrant": is_added_first})
            (one(**labelled(1, lengths[1])).loss + one(**labelled(2, 7)).loss).backward()
        sw.average_grads(model, group)
        assert_same_gradients(model, reference)


def _program(group, name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave")  # Nothing falls back.
        for is_added_first in True, False:
            assert_exact(group, PROGRAMS[name], is_added_first=is_added_first)


@pytest.mark.parametrize("name", PROGRAMS)
def test_added_code_is_exact_before_or_after_the_call(ranks, name):
    ranks(2).run(_program, name)


def _in_bf16(group):
    model, reference = (tiny().bfloat16() for _ in range(2))
    for one in model, reference:
        inserted("model.norm", by_index)(one)
    ours, theirs = (x(token_ids(1, 60)).logits for x in (sw.parallelize(model, group), reference))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_slight_scale_by_the_index_in_bf16(ranks):
    ranks(2).run(_in_bf16)


@cheap_tokens
def _replayed_experts(group):
    model, reference = pair(group, "mixtral")
    table = torch.rand(ZIGZAG, 4, generator=torch.Generator().manual_seed(0)).topk(2).indices

    def replay(cut, module, args, output):
        return *output[:2], cut(table)

    routers = [one.model.layers[0].mlp.gate for one in (model, reference)]
    by_hand = partial(replay, partial(sw.shard, dim=0, group=group))
    with routers[0].register_forward_hook(by_hand), pytest.raises(ValueError, match="leave out sw"):
        model(**labelled(1, ZIGZAG))
    for router in routers:
        router.register_forward_hook(partial(replay, torch.clone))
    assert_same_step(model, reference, group, labelled(1, ZIGZAG))


def test_a_table_for_each_token_is_given_whole(ranks):
    ranks(2).run(_replayed_experts)


def _stock_layers(group):
    model = sw.parallelize(tiny(), group)
    with ExitStack() as hooks:
        for name in LAYER, ATTENTION, "model.layers.1.mlp.up_proj":
            hooks.enter_context(after(name, by_index)(model))
        inserted(MLP, by_index)(model)
        model(**labelled(1, 12))
        with linear_inputs() as seen:
            model(**labelled(1, 12))
    assert len(seen) == 15
    assert {(x.shape[1], is_plain) for calls in seen.values() for x, is_plain in calls} == {
        (6, True)
    }

    twin, reference = copy.deepcopy(model), tiny()
    inserted(MLP, by_index)(reference)
    assert_same_step(twin, reference, group, padded())
    model.set_submodule(MLP, model.get_submodule(MLP).module)
    model(**labelled(1, 12))
    assert not any({"forward", "_call_impl"} & {*vars(x)} for x in model.model.layers.modules())


def test_stock_layers_keep_plain_rows_and_edges_go_with_the_code(ranks):
    ranks(2).run(_stock_layers)


class Kernel(torch.autograd.Function):
    """As Liger's, it takes addresses."""

    @staticmethod
    def forward(ctx, x, change, change_back):
        assert x.data_ptr()
        ctx.change_back = change_back
        return change(x) * 2

    @staticmethod
    def backward(ctx, grad):
        return ctx.change_back(grad) * 2, None, None


def kernel(change=torch.clone, change_back=torch.clone):
    return lambda x: Kernel.apply(x, change, change_back)


def _kernels(group):
    def add(model):
        for name in "model.norm", MLP, "lm_head":
            wrapped(name, kernel())(model)
        return after(MLP, steered)(model)

    assert_exact(group, add)
    for faulty in (
        kernel(steered),
        kernel(by_length),
        kernel(eight_back),
        kernel(change_back=by_index),
    ):
        model = sw.parallelize(tiny(), group)
        wrapped(MLP, faulty)(model)
        with pytest.warns(match="outside attention"), pytest.raises(ValueError, match="address"):
            model(**labelled(1, 9))


def test_kernels_that_take_addresses_get_plain_rows_if_they_mix_none(ranks):
    ranks(2).run(_kernels)


def _wrappers(group):
    import peft

    def make():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(tiny(), config).get_base_model()

    assert_exact(group, wrapped(LAYER, by_index), make)

    model, reference = pair(group)
    for one in model, reference:
        after(MLP, by_index)(one), after(LAYER, steered)(one), after("lm_head", by_index)(one)
    model.set_submodule(LAYER, checkpoint_wrapper(model.get_submodule(LAYER)))
    for module in model.model.layers[0].mlp, *model.model.layers, model:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    for one in model, reference:
        (one(**padded()).loss + one(**labelled(1, 6)).loss).backward()
    assert_same_gradients(model, reference)


def test_beside_lora_fsdp_and_torchs_checkpoint_wrapper(ranks):
    pytest.importorskip("peft")
    ranks(2).run(_wrappers)


def _draws(group):
    def make():
        model = tiny(attention_dropout=0.2)
        model.set_submodule(MLP, nn.Sequential(model.get_submodule(MLP), nn.Dropout(0.5)))
        before(MLP, lambda x: x + drawn.setdefault(len(drawn), torch.randn(24)))(model)
        return sw.parallelize(model, group)

    drawn, models = {}, (make(), make())
    models[1].gradient_checkpointing_enable()
    for model in models:
        torch.manual_seed(group.rank())
        (model(**labelled(1, 9)).loss + model(**labelled(1, 9)).loss).backward()
    assert_same_gradients(*models)
    assert not torch.equal(drawn[0], drawn[1])
    assert torch.equal(*sw.all_gather(torch.stack([*drawn.values()])[None], 0, group))


def test_added_code_draws_alike_on_all_ranks_and_in_a_rerun(ranks):
    ranks(2).run(_draws)


def _passing_hooks(group, is_hooked_first):
    models = [sw.parallelize(tiny("gpt2", resid_pdrop=0.3), group) for _ in range(2)]
    models[1].gradient_checkpointing_enable()
    for model in models:
        torch.manual_seed(0)
        losses = []
        for is_hooked in is_hooked_first, not is_hooked_first:
            with ExitStack() as stack:
                if is_hooked:
                    stack.enter_context(after("transformer.h.0.mlp", lambda _: None)(model))
                losses.append(model(**labelled(1, 9)).loss)
        losses[0].backward()
    assert_same_gradients(*models)


@pytest.mark.parametrize("is_hooked_first", [True, False])
def test_a_rerun_draws_alike_after_a_hook_has_come_or_gone(ranks, is_hooked_first):
    ranks(2).run(_passing_hooks, is_hooked_first)


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"steps": 0}

    def forward(self, x):
        self.state["steps"] += 1
        return x * self.state["steps"]


def _counter(group):
    models = pair(group)
    for model in models:
        inserted(MLP, WarmUp())(model)
    assert_same_step(*models, group, labelled(1, 9))


def test_the_rehearsal_leaves_a_counter_in_a_dict_as_it_was(ranks):
    ranks(2).run(_counter)


def _documents_after_a_fall_back(group):
    model = sw.parallelize(hybrid("qwen3_5_text"), group)
    after(f"{LAYER}.linear_attn.norm", lambda _: None)(model)
    with pytest.warns(match="on sharded"), pytest.raises(ValueError, match="documents apart"):
        model(**packed([4, 7]))


def test_documents_that_a_fall_back_would_join_are_refused(ranks):
    ranks(2).run(_documents_after_a_fall_back)


def _compiled(group):
    model, reference = pair(group, num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    compiled(**labelled(1, 9))
    for one in model, reference:
        after(MLP, by_index)(one)
    assert_same_step(compiled, reference, group, labelled(1, 9))
    torch.compiler.reset()


def test_a_hook_on_a_compiled_model(ranks):
    ranks(2).run(_compiled)


def _on_one_rank(group):
    (model, reference), shapes = pair(group), []
    if group.rank() == 0:
        after(MLP, lambda x: shapes.append(x.shape))(model)
    assert_same_step(model, reference, group, labelled(1, 9))
    assert shapes == [(1, 9, 24)] * (group.rank() == 0)
    if group.rank() == 0:  # As a logger of weights and gradients does.
        model.register_forward_hook(lambda *_: None)
        for weight in model.parameters():
            weight.register_hook(lambda grad: shapes.append(grad.shape))
    assert_same_step(model, reference, group, labelled(1, 9))
    for name in LAYER, "model.norm":
        with ExitStack() as stack, pytest.raises(ValueError, match="Register it on every rank"):
            if group.rank() == 0:
                stack.enter_context(after(name, lambda x: x.norm().item() and None)(model))
            model(**labelled(1, 9))
    if group.rank() == 0:
        after("lm_head", by_index)(model)
    with pytest.raises(ValueError, match="disagree on hooks"):
        model(**labelled(1, 9))


def test_a_hook_on_one_rank_may_watch(ranks):
    ranks(2).run(_on_one_rank)


class Reweighted(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **inputs):
        output = super().forward(input_ids=input_ids, labels=labels, **inputs)
        if labels is not None:
            output["loss"] = output.loss + by_index(output.logits)[..., 0].mean()
        return output


def _subclassed_head(group):
    def make():
        torch.manual_seed(0)
        return Reweighted(tiny_config("llama"))

    assert_exact(group, lambda model: None, make)
    model = sw.parallelize(make(), group)
    with linear_inputs() as seen:
        model(**labelled(1, 12))
    assert [x.shape[1] for x, _ in seen[model.lm_head.weight]] == [6]


def test_a_subclass_of_the_whole_model(ranks):
    ranks(2).run(_subclassed_head)


def registered_attention(model):
    def attend(module, query, *args, **kwargs):
        query = query * (1 + torch.arange(query.shape[2])[:, None] / 16)
        return transformers.AttentionInterface()["sdpa"](module, query, *args, **kwargs)

    transformers.AttentionInterface.register("by_index", attend)
    masks = transformers.AttentionMaskInterface
    masks.register("by_index", masks()["sdpa"])
    model.config._attn_implementation = "by_index"


def replaced_function(model):
    source = transformers.models.llama.modeling_llama
    rotate = source.apply_rotary_pos_emb

    def by_length(q, k, *args, **kwargs):
        return rotate(q * (q.shape[2] / 8) ** 0.25, k, *args, **kwargs)

    return mock.patch.object(source, "apply_rotary_pos_emb", by_length)


def hook_that_adds_a_hook(model):
    def add(*_):
        if not added:
            added.append(after("model.layers.1.mlp", by_index)(model))

    added = []
    return model.get_submodule(LAYER).register_forward_hook(add)


def accelerates_hook(model):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Steer(ModelHook):
        def post_forward(self, module, output):
            return steered(output)

    add_hook_to_module(model.get_submodule(MLP), Steer())


def write_to_the_residual(model):
    def hook(module, args):
        args[0][:, -1] *= 2

    norm = model.get_submodule("model.layers.1.post_attention_layernorm")
    return norm.register_forward_pre_hook(hook)


def attention_by_hand(model):
    def forward(self, hidden_states, **_):
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (x(hidden_states).unflatten(2, (-1, 8)).transpose(1, 2) for x in layers)
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(output.transpose(1, 2).flatten(2)), None

    attention = model.get_submodule(ATTENTION)
    attention.forward = partial(forward, attention)


def stretched_rope(model):
    def hook(module, args, kwargs):
        return args, kwargs | {"position_ids": kwargs["position_ids"].flip(1)}

    return model.model.rotary_emb.register_forward_pre_hook(hook, with_kwargs=True)


def own_call(model):
    class Called(type(model.get_submodule(MLP))):
        def __call__(self, x):
            return super().__call__(by_index(x))

    model.get_submodule(MLP).__class__ = Called


ELSEWHERE = {
    "a registered attention function": (registered_attention, tiny),
    "a function replaced in the model's file": (replaced_function, tiny),
    "a hook that adds a hook": (hook_that_adds_a_hook, tiny),
    "a hook of accelerate's kind": (accelerates_hook, tiny),
    "a write to the residual": (write_to_the_residual, tiny),
    "attention by hand": (attention_by_hand, tiny),
    "a hook on the positions": (stretched_rope, tiny),
    "a subclass's own __call__": (own_call, tiny),
    "a hook on the decoder": (
        after("model", lambda x: type(x)(last_hidden_state=by_index(x.last_hidden_state))),
        tiny,
    ),
    "a hook inside the experts": (
        after(f"{MLP}.experts.act_fn", lambda x: x - x.mean(0)),
        partial(tiny, "mixtral"),
    ),
    "hooks on the experts' weights": (weight_hooks, partial(tiny, "mixtral")),
    "a hook where heads come before tokens": (
        after(f"{ATTENTION}.q_norm", lambda x: x + x.roll(1, 2)),
        partial(tiny, "gemma3_text"),
    ),
    "a hook on a recurrent layer": (
        after(f"{LAYER}.linear_attn", eight_back),
        partial(hybrid, "qwen3_5_text"),
    ),
}


def _elsewhere(group, name):
    assert_exact(group, *ELSEWHERE[name])


@pytest.mark.parametrize("name", ELSEWHERE)
def test_added_code_in_other_places(ranks, name):
    ranks(2).run(_elsewhere, name)


def _tensor_parallel(world):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("sequence", "tensor"))
    model, reference = pair(mesh["sequence"])
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tensor"], plan | {"down_proj": RowwiseParallel()})
    for name in None, MLP, f"{MLP}.up_proj", f"{MLP}.down_proj":
        for one in (model, reference) if name else ():
            after(name, by_index)(one)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "seqweave")
            losses = [one(**padded()).loss for one in (model, reference)]
        sum(losses).backward()
        for weight in model.parameters():
            grad = weight.grad.to_local() if hasattr(weight, "to_local") else weight.grad
            grad.copy_(sw.all_reduce(grad, mesh["sequence"], op="mean"))
        assert_same_gradients(model, reference)


def test_beside_tensor_parallelism(ranks):
    ranks(4).run(_tensor_parallel)
