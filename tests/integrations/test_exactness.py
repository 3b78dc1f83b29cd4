"""Code in a block that reaches a sharded tensor by some other way than torch's operators."""

import copy
import dataclasses
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, Variable, forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from benchmarks.census.compare import gathers

WIDTH, TOKENS, TEXT = 8, 13, 3
sdpa = F.scaled_dot_product_attention
rerun = partial(checkpoint, use_reentrant=False)
reenter = partial(checkpoint, use_reentrant=True)


class Block(nn.Module):
    """`change(block, x, text)` gets tokens that are split, and a few that are whole."""

    def __init__(self, change):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.text, self.change = nn.Linear(WIDTH, WIDTH), change

    def forward(self, x, text):
        return x + self.outer(self.change(self, self.inner(x), self.text(text))).tanh()


class Model(nn.Module):
    def __init__(self, change, run=None):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(change) for _ in range(2))
        self.run = run

    def forward(self, x):
        x, text = self.embed(x), self.embed(x[:, :TEXT])
        for block in self.blocks:
            x = block(x, text) if self.run is None else self.run(block, x, text)
        return x


def function(forward, backward, name="Custom"):
    """`backward(gradient, x)`, with the saved input."""

    def run(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    members = {"forward": run, "backward": lambda ctx, g: backward(g, *ctx.saved_tensors)}
    return type(name, (Function,), {k: staticmethod(f) for k, f in members.items()}).apply


def clip(g, *_):
    return g.clamp(-0.05, 0.05)


def hooked(x, hook):
    if x.requires_grad:
        x.register_hook(hook)
    return x


def mixed(x):
    return x.sin() * x.mean(1, True) + x.roll(1, 1)


def attended(x, mask=None):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return sdpa(heads, heads.cos(), heads, mask).transpose(1, 2).flatten(2)


def within(context, run):
    def change(*args):
        with context():
            return run(*args)

    return change


def _pinned():
    """As `save_on_cpu(pin_memory=True)`, which needs a GPU."""
    return saved_tensors_hooks(lambda x: torch.empty(x.size(), dtype=x.dtype).copy_(x), lambda x: x)


def _shifted_by_strides(block, x, text):
    padded = F.pad(x, (0, 0, 1, 0))
    return padded.as_strided(x.shape, padded.stride(), 0) + x


def _windows_by_strides(block, x, text):
    batch, token, channel = x.stride()
    windows = x[:, 1:].as_strided((2, TOKENS - 2, 2, WIDTH), (batch, token, token, channel))
    return F.pad(windows.sum(2), (0, 0, 1, 1))


def _written(view):
    def change(block, x, text):
        view(x).mul_(2)
        return x

    return change


def _fast_weights(block, x, text):
    loss = (block.outer(x) - x).square().mean()
    (step,) = torch.autograd.grad(loss, block.outer.weight, create_graph=True)
    return F.linear(x, block.outer.weight - step)


def _force(block, x, text):
    energy = (mixed(x) * text.mean(1, True)).square().sum()
    pull, push = torch.autograd.grad(energy, (x, text), create_graph=True)
    return x + pull / 50 + push.mean(1, True) / 50


def _joined(x, text, then):
    return then(torch.cat([text, x], 1)).cumsum(1)[:, TEXT:] / 4


class _Doubles(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return clip(gradient) * 2


def _dirty_view(block, x, text):
    _Doubles.apply(x[:, 2:9])
    return x


def _view_after_a_write(block, x, text):
    view = x[..., :4]
    x.mul_(text[:, :1])
    return torch.cat([function(torch.sin, clip)(view), view], -1)


def _hook_after_use(block, x, text):
    y = x * 2 + x.sin()
    hooked(x, clip)
    return y


def _hook_on_a_node(block, x, text):
    y = x * 2
    x.grad_fn.register_prehook(lambda gradients: (clip(gradients[0]),))
    return y


def _hook_on_a_module(block, x, text):
    with block.outer.register_full_backward_hook(lambda m, given, _: (given[0].flip(1),)):
        return block.outer(x)


def _retained(block, x, text):
    x.retain_grad()
    mixed(x).square().sum().backward(inputs=[x], retain_graph=True)
    return x * x.grad.tanh()


def _backward_inside(block, x, text):
    block.outer(x.detach()).square().mean().backward()
    step, block.outer.weight.grad, block.outer.bias.grad = block.outer.weight.grad, None, None
    return x @ step


def _changed_list(block, x, text):
    order = [0, 1, 3, 2, 4]
    y = x.unflatten(-1, (2, 2, 2)).permute(order)
    order[3], order[4] = order[4], order[3]
    return y.flatten(2)


def _written_by_numpy(block, x, text):
    y = x.detach().clone()
    y[:, 1:].numpy()[:, 8] *= 2
    return x + y


def _scripted(x):
    x[:, 0] += 1
    return x.flip(1) * x


def _fp16_scores(block, x, text):
    big = (x * 400).half()
    scores = torch.baddbmm(big.new_zeros(1), big, (text * 400).half().mT, beta=0, alpha=1e-5)
    return x * scores.detach().isfinite().all(-1, True)


class _Scaled(torch.Tensor):
    """A weight that rounds its input by one scale for all tokens."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear:
            return super().__torch_function__(func, types, args, kwargs)
        x, weight = args
        return F.linear(x / x.abs().max(), weight.as_subclass(torch.Tensor))


class _Tagged(torch.Tensor):
    pass


class _Wrapper(torch.Tensor):
    """As `_Scaled`, below autograd."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        x, other = tree_map_only(cls, lambda y: y.inner, args)
        return func(x / x.abs().amax(), other)


CHECKPOINTS = {
    "one in another": lambda b, x, t: rerun(lambda y: rerun(mixed, y.cos()).sin(), x),
    "round attention, in another": lambda b, x, t: rerun(lambda y: rerun(attended, y) * y, x),
    "offloaded": within(save_on_cpu, lambda b, x, t: rerun(mixed, x)),
    "reentrant and offloaded": within(save_on_cpu, lambda b, x, t: reenter(mixed, x)),
    "reentrant in another": lambda b, x, t: rerun(lambda y: reenter(attended, y * 2).sin(), x),
    "another in a reentrant": lambda b, x, t: reenter(lambda y: rerun(mixed, y * 2), x),
    "of text beside tokens": lambda b, x, t: _joined(x, t, partial(reenter, attended)),
    "of a keyword": lambda b, x, t: rerun(lambda y: rerun(lambda z: mixed(z), z=y), x),
    "reentrant and pinned": within(_pinned, lambda b, x, t: reenter(attended, x)),
}
BIASES = {
    "upper left": lambda b, x, t: attended(x, causal_upper_left(TOKENS, TOKENS)),
    "lower right": lambda b, x, t: attended(x, causal_lower_right(TOKENS, TOKENS)),
    "few queries": lambda b, x, t: (
        x + sdpa(x[:, :5], x, x, causal_lower_right(5, TOKENS)).mean(1, True)
    ),
    "whole keys": lambda b, x, t: sdpa(x, t, t, causal_upper_left(TOKENS, TEXT)),
    "text beside tokens": lambda b, x, t: _joined(
        x, t, lambda y: attended(y, causal_upper_left(TEXT + TOKENS, TEXT + TOKENS))
    ),
    "by keyword, with a scale": lambda b, x, t: sdpa(
        query=x, key=x, value=x, attn_mask=causal_lower_right(TOKENS, TOKENS), scale=0.5
    ),
    "whole queries": lambda b, x, t: (
        x + sdpa(t, x, x, causal_lower_right(TEXT, TOKENS)).mean(1, True)
    ),
}
SUBCLASSES = {
    "a weight that takes a scale": lambda b, x, t: F.linear(x, b.text.weight.as_subclass(_Scaled)),
    "one below autograd": lambda b, x, t: x + x.detach() * _Wrapper(torch.ones_like(t[0, 0])),
    "a mere tag": lambda b, x, t: (x * t[0, 0].as_subclass(_Tagged)).as_subclass(torch.Tensor),
    "tokens that become one": lambda b, x, t: (
        x.as_subclass(_Tagged).cumsum(1).as_subclass(torch.Tensor)
    ),
    "a nested tensor": lambda b, x, t: (
        torch.nested.as_nested_tensor(list(x), layout=torch.jagged).values().view(x.shape).flip(1)
    ),
    "a fake quantizer's range": lambda b, x, t: torch.ao.quantization.FakeQuantize()(
        x.float()
    ).double(),
}
STRIDES = {
    "a shift": _shifted_by_strides,
    "windows of a slice": _windows_by_strides,
    "of a transpose": lambda b, x, t: x.mT.as_strided(x.shape, (TOKENS * WIDTH, 1, TOKENS)),
    "an offset": lambda b, x, t: x * x[:, 4:].storage_offset() / 30,
    "a branch on contiguity": lambda b, x, t: x * (1 + x[:, 1:].is_contiguous()),
    "unfold": lambda b, x, t: F.pad(x.unfold(1, 3, 1).sum(-1), (0, 0, 1, 1)),
    "a write by strides": _written(lambda x: x.as_strided((5,), (WIDTH + 1,), 3)),
}
ALIASES = {
    "a reshaped slice of one sample": _written(lambda x: x[:1, 3:].reshape(-1, 2, 4)),
    "a slice that splits its channels": _written(lambda x: x[:, 3:].reshape(2, -1, 2, 4)),
    "a slice that one device copies": _written(lambda x: x[:, 3:].reshape(-1, WIDTH)),
    "a contiguous slice": _written(lambda x: x[0, 3:].contiguous()),
    "a flattened transpose": _written(lambda x: x.mT.flatten(1)),
    "a cast that changes nothing": _written(lambda x: x[:, 1:].double()),
    "every other token of a view": _written(lambda x: x[..., :4][:, ::2]),
    "text beside tokens": lambda b, x, t: _joined(
        x, t, lambda y: (y[:, :TEXT].mul_(2), function(torch.sin, clip)(y))[1]
    ),
    "a Function's view after a write": _view_after_a_write,
    "a list of dimensions that changes": _changed_list,
    "a write by NumPy": _written_by_numpy,
    "a view that a Function changes": _dirty_view,
}
if hasattr(torch.jit, "script"):  # until torch 2.16
    ALIASES["TorchScript's write to a view"] = lambda b, x, t: (
        torch.jit.script(_scripted)(x[:, 1:]).mean(1, True) + x
    )
BACKWARDS = {
    "a Function that clips": lambda b, x, t: function(torch.sin, clip)(x),
    "one that reads the length": lambda b, x, t: function(torch.sin, lambda g, _: g / len(g[0]))(x),
    "one that mixes": lambda b, x, t: function(torch.sin, lambda g, y: g * mixed(y).flip(1))(x),
    "one named as a checkpoint": lambda b, x, t: function(
        lambda y: y.cumsum(1), lambda g, _: g.flip(1).cumsum(1).flip(1), "MyCheckpoint"
    )(x),
    "a hook that clips": lambda b, x, t: hooked(x, clip),
    "a hook that takes a norm": lambda b, x, t: hooked(x, lambda g: g / g.norm()),
    "a hook that writes": lambda b, x, t: hooked(x * 1, lambda g: (g[:, 5].zero_(), None)[1]) * 2,
    "a hook after the use": _hook_after_use,
    "a hook on a node": _hook_on_a_node,
    "a hook on a module": _hook_on_a_module,
    "a hook on a whole tensor": lambda b, x, t: x * hooked(t, clip).mean(1, True),
    "a Function on whole keys": lambda b, x, t: sdpa(x, function(torch.sin, clip)(t), t),
    "one on text beside tokens": lambda b, x, t: _joined(
        x, t, lambda y: attended(function(torch.sin, clip)(y))
    ),
    "one on a weight": lambda b, x, t: F.linear(x, function(torch.sign, clip)(b.text.weight)),
    "a hook on what a weight becomes": lambda b, x, t: x @ hooked(b.text.weight.tanh(), clip).T,
    "one on a mean": lambda b, x, t: x * function(torch.sin, clip)(x.mean(1, True)),
}
INNER_GRADIENTS = {
    "of a weight": _fast_weights,
    "of tokens and text": _force,
    "of a weight, under a checkpoint": lambda b, x, t: x + rerun(mixed, _fast_weights(b, x, t)),
    "retained": _retained,
    "by backward": _backward_inside,
    "a Hessian's product": lambda b, x, t: torch.autograd.functional.hvp(
        lambda y: mixed(y).square().mean(), x, x, create_graph=True
    )[1],
}
CONSTRUCTORS = {
    "tensor": lambda b, x, t: x + torch.tensor(x).flip(1),
    "Variable": lambda b, x, t: x + Variable(x.detach()).flip(1),
    "as_tensor": lambda b, x, t: torch.as_tensor(x, dtype=torch.float32).flip(1).double(),
    "asarray": lambda b, x, t: x + torch.asarray(x.detach(), copy=True).flip(1),
    "new_tensor": lambda b, x, t: x + t.new_tensor(x).flip(1),
    "Parameter": lambda b, x, t: x + nn.Parameter(x.detach(), False).flip(1),
    "NumPy": lambda b, x, t: x + torch.from_numpy(x.detach().numpy()).flip(1),
    "vjp": lambda b, x, t: torch.func.vjp(mixed, x)[1](x)[0],
    "grad": lambda b, x, t: torch.func.grad(lambda y: mixed(y).square().sum())(x) / 10,
    "grad of a weight": lambda b, x, t: (
        x @ torch.func.grad(lambda w: (x @ w).sin().mean())(b.text.weight)
    ),
    "jvp": lambda b, x, t: torch.func.jvp(mixed, (x,), (x.cos(),))[1],
    "vmap": lambda b, x, t: torch.vmap(lambda y: y - y.mean(0))(x),
}


def _if_finite(x, y):
    return x * y.detach().isfinite().all()


RANGES = {
    "baddbmm in fp16": _fp16_scores,
    "addmm in fp16": lambda b, x, t: _if_finite(
        x, torch.addmm(t[0, 0, :1].half(), (x[0] * 400).half(), (t[0].T * 400).half(), alpha=1e-5)
    ),
    "a product over tokens that cancels": lambda b, x, t: _if_finite(
        x, ((x * 0 + 1).mT.half() * 200) @ torch.linspace(-200, 200, TOKENS).half()[:, None]
    ),
    "a mean whose sum overflows": lambda b, x, t: _if_finite(x, (x + 3e4).half().mean(1)),
    "a spread whose squares overflow": lambda b, x, t: _if_finite(x, (x * 2e3).half().std(1)),
    "a group norm": lambda b, x, t: _if_finite(x, F.group_norm((x * 2e3).half().mT, 2)),
}
KINDS = {
    "checkpoints": CHECKPOINTS,
    "biases": BIASES,
    "subclasses": SUBCLASSES,
    "strides": STRIDES,
    "aliases": ALIASES,
    "backwards": BACKWARDS,
    "inner gradients": INNER_GRADIENTS,
    "constructors": CONSTRUCTORS,
    "ranges": RANGES,
}


def some_tokens(tokens=TOKENS):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(2, tokens, WIDTH, generator=generator, dtype=torch.float64)


def assert_same_step(group, reference, prepare=lambda model: None, tolerance=1e-9, plan=None):
    model = sw.parallelize(copy.deepcopy(reference), group, plan=plan)
    results = []
    for module in reference, model:
        prepare(module)
        for _ in range(2):  # The second follows recipes.
            module.zero_grad()
            outputs = tree_leaves(module(some_tokens()))
            sum((y * y.detach().cos().nan_to_num()).sum() for y in outputs).backward()
        if module is model:
            sw.average_grads(model, group)
        results.append((outputs, {name: p.grad for name, p in module.named_parameters()}))
    torch.testing.assert_close(*results[::-1], rtol=tolerance, atol=tolerance)


def model_of(change, run=None):
    torch.manual_seed(0)
    return Model(change, run).double()


def _failures(group, kind):
    warnings.simplefilter("ignore")
    failures = {}
    for name, change in KINDS[kind].items():
        try:
            with sw.fail_together(group):
                assert_same_step(group, model_of(change), tolerance=1e-6)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[:300]
    return failures


@pytest.mark.parametrize("kind", KINDS)
def test_code_in_a_block_gets_one_process_result(ranks, kind):
    assert ranks(3).run(_failures, kind) == [{}] * 3


def _whole_blocks(group):
    for context in save_on_cpu, _pinned, nullcontext:
        for run in rerun, reenter, lambda *args: rerun(rerun, *args):
            for change in lambda b, x, t: attended(x), _fast_weights:
                if change is not _fast_weights or (run is rerun and context is nullcontext):
                    assert_same_step(group, model_of(change, within(context, run)))


def test_whole_blocks_under_nested_and_offloaded_checkpoints(ranks):
    ranks(2).run(_whole_blocks)


def _hooks_on_weights(group):
    def prepare(model):
        for weight in model.parameters():
            weight.register_hook(clip)

    assert_same_step(group, model_of(lambda b, x, t: sdpa(x, t, t)), prepare)


def test_a_hook_on_a_weight_gets_one_process_gradient(ranks):
    ranks(2).run(_hooks_on_weights)


@torch.no_grad()
def _freed_weight(group):
    reference, model = (model_of(lambda b, x, t: x) for _ in range(2))
    bias = sw.parallelize(model, group).blocks[0].inner.bias

    def load(*_):
        bias.untyped_storage().resize_(bias.nbytes)
        bias.copy_(reference.blocks[0].inner.bias)

    model.blocks[0].register_forward_pre_hook(load)
    for is_freed in False, False, False, True:  # The third follows samples that were kept.
        if is_freed:
            bias.untyped_storage().resize_(0)
        torch.testing.assert_close(model(some_tokens()), reference(some_tokens()))


def test_a_weights_memory_may_be_freed_between_forwards(ranks):
    ranks(2).run(_freed_weight)


def _causal(group):
    with gathers() as names:
        sw.parallelize(model_of(BIASES["upper left"]), group)(some_tokens())
    return names


def test_torchs_causal_bias_is_split(ranks):
    assert ranks(2).run(_causal) == [[], []]


def _refused(group):
    for message, change in {
        "address to a kernel": lambda b, x, t: x + 0 * x.data_ptr(),
        "already split": lambda b, x, t: sw.all_gather(x, 1, group),
        "another tensor's .data": lambda b, x, t: setattr(t, "data", x),
        "storage in place": lambda b, x, t: t.detach().set_(x.detach()),
        "register_hook on the tensor": lambda b, x, t: x.grad_fn.register_hook(print),
    }.items():
        with pytest.raises(ValueError, match=message):
            sw.parallelize(model_of(change), group)(some_tokens())
    model, x = sw.parallelize(model_of(lambda b, x, t: x), group), some_tokens()
    with pytest.raises(ValueError, match="forward-mode"), forward_ad.dual_level(), torch.no_grad():
        model(forward_ad.make_dual(x, x))
    with pytest.raises(ValueError, match="forward-mode"):
        torch.func.grad(lambda y: model(y).sum())(x)


def test_what_cannot_be_followed_is_refused_on_every_rank(ranks):
    ranks(2).run(_refused)


@dataclasses.dataclass(slots=True, frozen=True)
class _Slotted:
    tokens: torch.Tensor


class _Outputs(Model):
    def forward(self, x):
        return self.wrap(super().forward(x))


def _outputs(group):
    torch.manual_seed(0)
    reference = _Outputs(lambda b, x, t: x).double()
    reference.wrap = lambda x: (x, x.mean(1) + torch.inf)
    model = sw.parallelize(copy.deepcopy(reference), group)
    for module in model, reference:
        sum(y.sum() for y in module(some_tokens())).backward()
    sw.average_grads(model, group)
    torch.testing.assert_close(model.embed.weight.grad, reference.embed.weight.grad)

    model.wrap = reference.wrap = _Slotted
    tokens = model(some_tokens()).tokens
    assert type(tokens) is torch.Tensor
    torch.testing.assert_close(tokens, reference(some_tokens()).tokens)


def test_infinite_outputs_and_dataclasses_with_slots(ranks):
    ranks(2).run(_outputs)


@dataclasses.dataclass
class _Nested:
    inner: dict
    count: int = 3


class _Pair(NamedTuple):
    tokens: torch.Tensor
    best: torch.Tensor


OUTPUTS = {
    "a NaN beside the tokens": (lambda x: (x, x.sum(1) * torch.nan), lambda y: y[0]),
    "integers in a named tuple": (lambda x: _Pair(x, x.argmax(1)), lambda y: y[0] * y[1][:, None]),
    "nested dataclasses": (
        lambda x: [_Nested({"x": _Slotted(x)})],
        lambda y: y[0].inner["x"].tokens,
    ),
    "an object of the user's": (lambda x: SimpleNamespace(x=x), lambda y: y.x.cumsum(1)),
    "a distribution": (
        lambda x: torch.distributions.Normal(x, 1),
        lambda y: y.log_prob(y.mean.flip(1)),
    ),
    "one tensor twice": (lambda x: (x, x[:, 1:]), lambda y: y[0][:, 1:] * y[1]),
}


def _output(group, name):
    torch.manual_seed(0)
    reference = _Outputs(lambda b, x, t: x).double()
    reference.wrap, read = OUTPUTS[name]
    results = []
    for module in sw.parallelize(copy.deepcopy(reference), group), reference:
        (loss := read(module(some_tokens())).square().sum()).backward()
        results.append((loss, sw.all_reduce(module.embed.weight.grad, group, op="mean")))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", OUTPUTS)
def test_any_output_holds_one_process_values(ranks, name):
    ranks(2).run(_output, name)


def _own_losses(group):
    """The objective is the mean of losses that differ between ranks."""
    torch.manual_seed(0)
    reference = _Outputs(BACKWARDS["a Function on whole keys"]).double()
    model = sw.parallelize(copy.deepcopy(reference), group)
    model.wrap = reference.wrap = partial(torch.logsumexp, dim=1)
    model(some_tokens())[group.rank()].square().sum().backward()
    sw.average_grads(model, group)
    (reference(some_tokens()).square().sum() / 2).backward()
    torch.testing.assert_close(model.embed.weight.grad, reference.embed.weight.grad)


def test_each_rank_may_have_a_loss_of_its_own(ranks):
    ranks(2).run(_own_losses)


class _Elements(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.count += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
        return result


def _elements_in_backward(group, frames):
    table = nn.Parameter(torch.ones(frames * 6, 1))
    model = model_of(lambda b, x, t: (x.flatten(1, 2) * table).view(x.shape))
    loss = sw.parallelize(model, group)(some_tokens(frames * 6).unflatten(1, (frames, 6))).sum()
    with _Elements() as made:
        loss.backward()
    return made.count


def test_backward_grows_as_the_frames_do(ranks):
    few, many = (ranks(2).run(_elements_in_backward, frames)[0] for frames in (10, 100))
    assert many < 11 * few


def _tensor_parallel(group):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    import diffusers_models as models

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tensor", "sequence"))
    feed_forward = {
        "blocks.*.ffn.net.0.proj": ColwiseParallel(),
        "blocks.*.ffn.net.2": RowwiseParallel(),
    }
    for make, plan in (
        (models.flux, {"proj_out": ColwiseParallel(output_layouts=Replicate())}),
        (models.wan, feed_forward),
    ):
        model, reference, inputs = models.with_reference(mesh["sequence"], make)
        parallelize_module(model, mesh["tensor"], plan)
        got, expected = models.forward(model, inputs), models.forward(reference, inputs)
        models.assert_near(got, expected)
        models.loss_of(got).backward()
        models.loss_of(expected).backward()
        for (name, ours), theirs in zip(
            model.named_parameters(), reference.parameters(), strict=True
        ):
            gradient = ours.grad.full_tensor() if hasattr(ours, "to_local") else ours.grad
            gradient = sw.all_reduce(gradient, mesh["sequence"], op="mean")
            torch.testing.assert_close(gradient, theirs.grad, atol=2e-4, rtol=1e-3, msg=name)


def test_torchs_tensor_parallelism_inside_split_blocks(ranks):
    pytest.importorskip("diffusers")
    ranks(4).run(_tensor_parallel)


@torch.no_grad()
def _quantized(group):
    from torchao import quantization

    x = some_tokens().float()
    x[0, -1] *= 40
    per_tensor = {"granularity": quantization.PerTensor()}
    for config in (
        quantization.Float8DynamicActivationFloat8WeightConfig(**per_tensor),
        quantization.Int8DynamicActivationInt8WeightConfig(**per_tensor),
        quantization.Int8WeightOnlyConfig(),
    ):
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(WIDTH, 32), nn.Sequential(nn.Linear(32, 32)))
        # It asks for a GPU, although its operators run on the CPU too.
        with mock.patch.object(quantization.quant_api, "_check_hardware_support"):
            quantization.quantize_(reference[1], config)
        model = sw.parallelize(copy.deepcopy(reference), group)
        torch.testing.assert_close(model(x), reference(x))


def test_torchaos_scales_cover_all_tokens(ranks):
    pytest.importorskip("torchao")
    ranks(2).run(_quantized)
