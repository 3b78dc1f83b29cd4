"""Guidance in parallel finds the state that passes share, wherever it is kept."""

import contextlib
from unittest import mock

import diffusers
import pytest
import torch

import diffusers_pipelines as pipelines
import seqweave as sw
from diffusers_models import assert_near
from diffusers_pipelines import STEPS, counting_samples, mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:no two passes")

MEMORY = {}


def blended(x, last):
    return x if last is None else x + last.mean() + last.std()


@contextlib.contextmanager
def on_the_class(model):
    """As TeaCache is put in: every third call repeats the one before."""
    kind, stock = type(model), type(model).forward
    kind.calls = []

    def forward(self, hidden_states, *args, **kwargs):
        if len(self.calls) % 3 == 2:
            self.calls.append(self.calls[-1])
        else:
            self.calls.append(stock(self, hidden_states, *args, **kwargs))
        return self.calls[-1]

    with mock.patch.object(kind, "forward", forward):
        yield
    del kind.calls


class Remembering:
    def __init__(self, stock):
        self.stock, self.last = stock, None

    def __call__(self, *args, **kwargs):
        output = blended(self.stock(*args, **kwargs), self.last)
        self.last = output
        return output


def in_a_processor(model):
    attention = next(x for x in model.modules() if hasattr(x, "processor"))
    return mock.patch.object(attention, "processor", Remembering(attention.processor))


def in_a_global(model):
    def hook(module, args, x):
        MEMORY["last"] = blended(x, MEMORY.get("last"))
        return MEMORY["last"]

    MEMORY.clear()
    return model.proj_out.register_forward_hook(hook)


def in_a_closure(model):
    last = None

    def hook(module, args, x):
        nonlocal last
        last = blended(x, last)
        return last

    return model.proj_out.register_forward_hook(hook)


def in_a_buffer(model):
    def hook(module, args, x):
        module.count.data += 1
        return x * module.count

    model.proj_out.register_buffer("count", torch.zeros(()))
    return model.proj_out.register_forward_hook(hook)


def assert_exact(keep_state, make=pipelines.wan, shape=(2, 1), **keywords):
    (stock, run), (pipe, _) = make(), make()
    plain = run(stock)
    with keep_state(stock.transformer):
        expected = [run(stock, **keywords) for _ in range(2)]
    assert not torch.allclose(expected[0], plain, atol=1e-3)
    assert_near(run(sw.parallelize(pipe, mesh_of(*shape))), plain)  # It has earned trust by now.
    with keep_state(pipe.transformer):
        assert_near([run(pipe, **keywords) for _ in range(2)], expected)
    return pipe, run


def _state(group, keep_state):
    assert_exact(keep_state, pipelines.ltx)
    pipe, run = assert_exact(keep_state)
    run(pipe)
    with counting_samples(pipe.transformer) as seen:  # Without the state, the lanes divide again.
        run(pipe)
    assert len(seen) == STEPS


@pytest.mark.parametrize(
    "keep_state", [on_the_class, in_a_processor, in_a_global, in_a_closure, in_a_buffer]
)
def test_passes_that_share_state_are_exact(ranks, keep_state):
    ranks(2).run(_state, keep_state)


def _split_lanes(group):
    assert_exact(in_a_processor, shape=(2, 2))


def test_state_in_lanes_that_split_the_sequence(ranks):
    ranks(4).run(_split_lanes)


def _from_the_last_step(model):
    last = [None]

    def hook(module, args, kwargs, output):
        if kwargs["timestep"].max() < 10:
            last[0] = blended(output[0], last[0])
            return (last[0],)

    return model.register_forward_hook(hook, with_kwargs=True), last


def _late_state(group):
    (stock, run), (pipe, _) = pipelines.wan(), pipelines.wan()
    _from_the_last_step(stock.transformer)
    _, last = _from_the_last_step(sw.parallelize(pipe, mesh_of(2, 1)).transformer)
    with pytest.raises(ValueError, match="has begun to keep state between its passes"):
        run(pipe)
    last[0] = None
    assert_near(run(pipe), run(stock))


def test_state_that_begins_late_is_refused_and_then_exact(ranks):
    ranks(2).run(_late_state)


def _harmless(group):
    def remember_a_table(module, args, x):
        if not hasattr(module, "table"):
            module.table = torch.linspace(1, 2, x.shape[-1])
        return x * module.table

    def with_lora(model):
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["to_q"]))
        model.set_adapters("default", 0.7)

    peft, cpu = pytest.importorskip("peft"), torch.device("cpu")
    for change in (
        lambda model: model.proj_out.register_forward_hook(remember_a_table),
        with_lora,
        lambda model: model.enable_layerwise_casting(torch.float16, torch.float32),
        lambda model: diffusers.hooks.apply_group_offloading(model, cpu, cpu, "leaf_level"),
        lambda model: model.blocks[0].compile(backend="eager"),
    ):
        (stock, run), (pipe, _) = pipelines.wan(), pipelines.wan()
        for each in stock, sw.parallelize(pipe, mesh_of(2, 1)):
            torch.manual_seed(0)
            change(each.transformer)
        run(pipe, attention_kwargs={"scale": 0.3})
        with counting_samples(pipe.transformer) as seen:
            got = run(pipe, attention_kwargs={"scale": 0.3})
        assert_near(got, run(stock, attention_kwargs={"scale": 0.3}))
        assert len(seen) <= STEPS + 1


def test_a_memo_adapters_offloading_and_compiling_keep_the_lanes_apart(ranks):
    ranks(2).run(_harmless)
