"""Ranks whose generators, buffers or weights differ agree or raise."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqweave as sw

models = pytest.importorskip("diffusers_models")
language = pytest.importorskip("language_models")
peft = pytest.importorskip("peft")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.register_buffer("gain", torch.linspace(1, 2, width))

    def forward(self, x):
        return x + self.linear(x).tanh() * self.gain


class Model(nn.Module):
    def __init__(self, width=8, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(width) for _ in range(2))
        self.x = torch.randn(1, 7, width)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x

    def run(self, block, x):
        return block(x)


def pair(group, reference):
    return sw.parallelize(copy.deepcopy(reference), group), reference


def seed(number):
    random.seed(number)
    np.random.seed(number)


def next_draws():
    return random.random(), np.random.rand()


class Masking(Block):
    def forward(self, x):
        mask = torch.from_numpy(np.random.rand(x.shape[1], 1) < 0.5)
        return super().forward(x * mask * random.uniform(1, 2))


class Checkpointed(Model):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


def _two_steps(model, number):
    seed(number)
    model.zero_grad()
    outputs = []
    for _ in range(2):
        outputs.append(model(model.x))
        models.loss_of(outputs[-1:]).backward()
    return outputs, next_draws()


def _host_generators(group, kind, trains):
    model, reference = pair(group, kind(block=Masking).train(trains))
    expected, later = _two_steps(reference, 0)
    grads = [p.grad for p in reference.parameters()]
    for number in group.rank(), 0:
        outputs, own_later = _two_steps(model, number)
        sw.average_grads(model, group)
        models.assert_near([outputs, [p.grad for p in model.parameters()]], [expected, grads])
        seed(number)  # A rank that was seeded apart gets its own stream back.
        assert own_later == (next_draws() if number else later)


@pytest.mark.parametrize("kind, trains", [(Model, False), (Checkpointed, True)])
def test_pythons_and_numpys_generators_follow_the_first_ranks(ranks, kind, trains):
    ranks(2).run(_host_generators, kind, trains)


def assert_refused_until_all_have(change, group, model, reference, run, match):
    models.assert_near(run(model), run(reference))
    if group.rank():
        change(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=match):
            run(model)
    if not group.rank():
        change(model)
    change(reference)
    models.assert_near(run(model), run(reference))


def call(model):
    return model(model.x)


def weight_of(model):
    return model.blocks[1].linear.weight


def _load(model):
    model.load_state_dict({name: x.flip(0) for name, x in model.state_dict().items()})


def _step(model):
    weight_of(model).grad = torch.ones_like(weight_of(model))
    torch.optim.AdamW([weight_of(model)], fused=True).step()


def _one_value(model):
    weight_of(model).detach()[70, 2] = 3


def _row_through_data(model):
    weight_of(model).data[71] = 0.5


def _column_through_data(model):
    weight_of(model).data[:, 33] = 0.5


def _new_data(model):
    weight_of(model).data = weight_of(model).data.T.clone()


def _later_weights(group):
    for change in _load, _step, _one_value, _row_through_data, _column_through_data, _new_data:
        model, reference = pair(group, Model(256))
        assert_refused_until_all_have(change, group, model, reference, call, r"\d weights, such as")
    with torch.inference_mode():
        model, reference = sw.parallelize(Model(256), group), Model(256)
        assert_refused_until_all_have(_load, group, model, reference, call, r"\d weights, such as")

    # Torch counts this write on one rank only.
    model, reference = pair(group, Model(256))
    call(model)
    (weight_of(model).data if group.rank() else weight_of(model).detach()).mul_(2)
    weight_of(reference).data.mul_(2)
    models.assert_near(call(model), call(reference))


def test_weights_that_change_after_the_first_forward(ranks):
    ranks(2).run(_later_weights)


def _buffers(group):
    def change(model):
        model.blocks[0].gain[3] = 5

    model, reference = pair(group, Model())
    match = r"1 buffers, such as blocks\.0\.gain"
    assert_refused_until_all_have(change, group, model, reference, call, match)
    model.blocks[1].gain *= 1 + 2e-7 * group.rank()  # as another device might round it
    for _ in range(2):
        models.assert_near(call(model), call(reference))

    model, _ = language.pair(group)
    model.model.rotary_emb.inv_freq *= 1 + group.rank()
    with pytest.raises(ValueError, match="inv_freq"):
        model(**language.labelled(1, 9))


def test_buffers_that_differ_by_more_than_rounding(ranks):
    ranks(2).run(_buffers)


def _another_lora(group):
    def add(model, number):
        torch.manual_seed(number)
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["to_q"]))

    def swap(model):
        model.delete_adapters("default")
        add(model, 2)

    reference, inputs = models.build(models.wan)
    add(reference, 1)
    assert_refused_until_all_have(
        swap, group, *pair(group, reference), lambda x: models.forward(x, inputs), "such as .*lora"
    )


def test_another_lora_of_the_same_shape_on_one_rank(ranks):
    ranks(2).run(_another_lora)


class Skipping(Model):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=True) if random.random() < 0.6 else x


def _layer_drop(group):
    model, reference = pair(group, Skipping(block=Masking))
    for each in model, reference:
        each.x.requires_grad_()
    expected, _ = _two_steps(reference, 0)
    outputs, _ = _two_steps(model, group.rank())
    models.assert_near(outputs, expected)
    models.assert_same_grads(model, reference, group)


class Normed(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)
        nn.utils.parametrizations.spectral_norm(self.linear)

    def forward(self, x):
        return super().forward(self.norm(x.mT).mT)


def _buffers_that_training_updates(group):
    model, reference = pair(group, Model(block=Normed))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for _ in range(3):
        models.assert_same_step(model, reference, None, group, lambda each, _: [call(each)])
        for optimizer in optimizers:
            optimizer.step()
    models.assert_near(call(model.eval()), call(reference.eval()))


def _a_processors_scale(group):
    class Scaled:
        def __init__(self, stock):
            self.stock, self.scale = stock, [1.0]

        def __call__(self, *args, **kwargs):
            return self.stock(*args, **kwargs) * self.scale[0]

    def change(model):  # as set_ip_adapter_scale does
        model.blocks[0].attn2.processor.scale = [0.3]

    reference, inputs = models.build(models.wan)
    reference.blocks[0].attn2.processor = Scaled(reference.blocks[0].attn2.processor)
    assert_refused_until_all_have(
        change, group, *pair(group, reference), lambda x: models.forward(x, inputs), "scale"
    )


def _a_number_in_a_layer(group):
    def change(model):
        model.model.layers[1].self_attn.scaling *= 2

    inputs = language.labelled(1, 9)
    assert_refused_until_all_have(
        change, group, *language.pair(group), lambda x: x(**inputs).loss, "scaling"
    )


class Noting(Block):
    def __init__(self, width):
        super().__init__(width)
        self.seconds, self.noise, self.table = 0.0, np.random.default_rng(0), torch.ones(width)

    def forward(self, x):
        self.seconds = time.perf_counter()
        return super().forward(x) * self.table * self.noise.uniform(1, 2)


def _attributes(group):
    for name, change in {
        "noise": lambda model: model.blocks[0].noise.random(),
        "table": lambda model: model.blocks[0].table.mul_(2),
    }.items():
        model, reference = pair(group, Model(block=Noting))
        match = f"1 attributes, such as blocks.0.{name}"
        assert_refused_until_all_have(change, group, model, reference, call, match)


def test_attributes_are_compared_unless_the_forward_sets_them(ranks):
    ranks(2).run(_attributes)


class Switched(Block):
    def __init__(self, width):
        super().__init__(width)
        self.shift, self.gated, self.mode, self.limit, self.axes = 1, False, "tanh", 1, (1,)
        self.rank, self.path, self.calls, self.notes = 0, "", 1000, None

    @property
    def activation(self):
        return getattr(torch, self.mode)

    def limited(self, x):
        return x if self.limit is None else x.clamp(max=self.limit)

    def forward(self, x):
        self.calls += 1 + self.rank + bool(self.notes)
        x = self.limited(self.activation(super().forward(x))).roll(self.shift, self.axes)
        return x * x.sigmoid() if self.gated else x


def _switches(group):
    changes = {"shift": 2, "gated": True, "mode": "sin", "limit": None, "axes": (2,)}
    for name, value in changes.items():
        model, reference = pair(group, Model(block=Switched))
        model.blocks[0].rank, model.blocks[0].path = group.rank(), f"copy-{group.rank()}"
        call(model)
        model.blocks[0].notes = group.rank() / 2

        def change(model, name=name, value=value):
            setattr(model.blocks[1], name, value)

        match = f"1 attributes, such as blocks.1.{name}"
        assert_refused_until_all_have(change, group, model, reference, call, match)


def test_integers_and_texts_are_compared_if_a_forward_reads_them(ranks):
    ranks(2).run(_switches)


def _generate_with_other_weights(group):
    def generate(model):
        options = {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
        return model.generate(language.token_ids(1, 5), max_new_tokens=2, **options).logits

    assert_refused_until_all_have(_load, group, *language.pair(group), generate, "weights")


@pytest.mark.parametrize(
    "program",
    [
        _layer_drop,
        _buffers_that_training_updates,
        _a_processors_scale,
        _a_number_in_a_layer,
        _generate_with_other_weights,
    ],
)
def test_other_programs_agree_or_raise(ranks, program):
    ranks(2).run(program)
