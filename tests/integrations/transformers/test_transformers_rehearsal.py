"""The rehearsal sees training mode and later modules, and leaves no trace."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import MinMaxObserver

transformers = pytest.importorskip("transformers")

from transformers.integrations.neftune import activate_neftune  # noqa: E402

import seqweave as sw  # noqa: E402
from language_models import (  # noqa: E402
    Before,
    assert_same_step,
    labelled,
    pair,
    tiny,
    tiny_config,
    token_ids,
)

MLP = "model.layers.0.mlp"


def insert(model, name, change, always=False):
    model.set_submodule(name, Before(model.get_submodule(name), change, always))
    return model


def running_sum(x):
    return x.cumsum(1)


def indexed(x):
    return x + torch.arange(x.shape[1])[:, None]


class TwoAhead(transformers.LlamaForCausalLM):
    needs_labels = True

    def forward(self, input_ids=None, labels=None, **keywords):
        output = super().forward(input_ids=input_ids, labels=labels, **keywords)
        if self.training and (labels is not None or not self.needs_labels):
            logits = output.logits[:, :-2]
            targets = (labels if self.needs_labels else input_ids)[:, 2 : logits.shape[1] + 2]
            ahead = F.cross_entropy(logits.transpose(1, 2), targets)
            output["loss"] = output.get("loss", 0) + ahead
        return output


def _loss_of_training(group):
    reference = TwoAhead(tiny_config("llama"))
    reference.load_state_dict(tiny().state_dict())
    model = sw.parallelize(copy.deepcopy(reference), group)
    assert_same_step(model, reference, group, labelled(2, 11))
    assert_same_step(model.eval(), reference.eval(), group, labelled(2, 11))

    model.train().needs_labels = reference.train().needs_labels = False
    assert_same_step(model, reference, group, {"input_ids": token_ids(2, 11)})


def test_a_loss_that_only_training_adds(ranks):
    ranks(2).run(_loss_of_training)


def noisy():
    model = tiny("mixtral", attention_dropout=0.3, router_jitter_noise=0.5)
    activate_neftune(model, 50.0)
    return insert(model, "model.norm", lambda x: F.dropout(x, 0.5) + torch.randn_like(x))


def _mixing_of_training(group):
    for name, change in (MLP, running_sum), ("lm_head", running_sum), (MLP, indexed):
        model, reference = (insert(tiny(), name, change) for _ in range(2))
        assert_same_step(sw.parallelize(model, group), reference, group, labelled(1, 9))

    # These layers are torch's own, so nothing but the rehearsal tells that they mix tokens.
    for name in MLP, "lm_head":
        model, reference = tiny(), tiny()
        for one in model, reference:
            norm = nn.Flatten(0, 1), nn.BatchNorm1d(24), nn.Unflatten(0, (1, -1))
            one.set_submodule(name, nn.Sequential(*norm, one.get_submodule(name)))
            one.get_submodule(name)[1].eval()
        with warnings.catch_warnings(action="error"):
            assert_same_step(sw.parallelize(model, group), reference, group, labelled(1, 9))
        with pytest.warns(match="in training mode, .*it mixes tokens"):
            assert_same_step(model.train(), reference.train(), group, labelled(1, 9))
        assert_same_step(model.eval(), reference.eval(), group, labelled(1, 9))
        assert model.generate(token_ids(1, 4), max_new_tokens=2, use_cache=True).shape == (1, 6)


def test_mixing_that_only_training_does(ranks):
    ranks(2).run(_mixing_of_training)


def _statistics(group):
    models = pair(group)
    for model in models:
        model.set_submodule(MLP, nn.Sequential(MinMaxObserver(), model.get_submodule(MLP)))
    with pytest.warns(match="in layers.0.mlp.0,"):
        assert_same_step(*models, group, labelled(1, 9))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_librarys_statistics_cover_all_tokens(ranks):
    ranks(2).run(_statistics)


class Bookkeeper(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.steps, self.history = 0, []
        self.gain = nn.Parameter(torch.full((width,), 3.0))
        self.norm = nn.BatchNorm1d(width, affine=False)
        self.register_buffer("total", torch.zeros(width))

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.history.append(x.shape)
            self.gain.data.clamp_(max=2.0)
            self.norm(x.flatten(0, 1))
            self.total = self.total + x.detach().sum((0, 1))
        return x * self.gain


def _no_trace(group):
    sampled = insert(tiny(), MLP, lambda x: x * torch.randint(1, 4, x.shape))
    for model in noisy(), sampled:
        insert(model, "model.layers.1.mlp", books := Bookkeeper(24), always=True).eval()
        state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        sw.parallelize(model, group)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), generator)
        assert not any(module.training for module in model.modules())
        with warnings.catch_warnings(action="error"):
            assert model.train()(**labelled(1, 9)).loss.isfinite()
        assert books.steps == len(books.history) == 1


def test_noise_is_not_refused_and_state_is_kept(ranks):
    ranks(2).run(_no_trace)


def _later_modules(group):
    for name in MLP, "lm_head":
        model, reference = pair(group)
        stock = model.get_submodule(name)
        for one in model, reference:
            insert(one, name, running_sum, always=True)
        assert_same_step(model, reference, group, labelled(1, 9))
        for one in model, reference:
            one.set_submodule(name, one.get_submodule(name).module)
        assert_same_step(model, reference, group, labelled(1, 9))

    graphs = []
    compiled = torch.compile(stock, backend=lambda graph, _: graphs.append(graph) or graph)
    model.lm_head = compiled
    assert_same_step(torch.compile(model, backend="eager"), reference, group, labelled(1, 9))
    model(**labelled(1, 9))
    assert graphs
    torch.compiler.reset()


def test_modules_added_after_the_call(ranks):
    ranks(2).run(_later_modules)
