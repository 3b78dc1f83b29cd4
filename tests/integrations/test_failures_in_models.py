"""A parallelized model's ranks fail together, wherever in either pass one of them fails."""

from unittest import mock

import pytest
import torch

import seqweave as sw
from seqweave.ranks import failures
from test_failures import outcome, quick_watcher

diffusion = pytest.importorskip("diffusers_models")
language = pytest.importorskip("language_models")
accelerate = pytest.importorskip("accelerate")

OUT_OF_MEMORY = "CUDA out of memory."


def break_in(layer, direction, is_due):
    def fail(*_):
        if is_due():
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    def fail_later(module, args, output):
        output.register_hook(fail)

    return layer.register_forward_hook(fail if direction == "forward" else fail_later)


@quick_watcher
def each_layer_in_turn(group, library):
    if library == "transformers":
        (model, reference), inputs = language.pair(group), language.labelled(1, 9)
        layers = [model.model.embed_tokens, *(x.mlp for x in model.model.layers), model.lm_head]
    else:
        model, reference, inputs = diffusion.with_reference(group, diffusion.wan)
        layers = [model.patch_embedding, *(block.ffn for block in model.blocks)]
    outcomes = []
    for layer in layers:
        for direction in "forward", "backward":
            with break_in(layer, direction, lambda: group.rank() == 1):
                outcomes.append(outcome(lambda: model(**inputs)[0].sum().backward()))
            model.zero_grad()
    if library == "transformers":
        language.assert_same_step(model, reference, group, inputs)
    else:
        diffusion.assert_same_step(model, reference, inputs, group)
    return outcomes


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_failure_in_any_layer(ranks, library):
    for first, failed, last in zip(*ranks(3).run(each_layer_in_turn, library), strict=True):
        assert failed == (torch.OutOfMemoryError, OUT_OF_MEMORY)
        assert first == last and issubclass(first[0], sw.PeerError)
        assert first[1].startswith("rank 1 failed with")


@quick_watcher
def find_the_batch_size(group, direction):
    model, reference = language.pair(group)
    tried, failed_allocations = [], []

    def is_due():
        if group.rank() == 1 and tried[-1] > 2:
            failed_allocations.append(tried[-1])
            return True
        return False

    @accelerate.find_executable_batch_size(starting_batch_size=4)
    def step(batch):
        tried.append(batch)
        model.zero_grad()
        model(**language.labelled(batch, 9)).loss.backward()

    with (
        break_in(model.model.layers[0].mlp, direction, is_due),
        mock.patch.object(failures, "_failed_allocations", failed_allocations.__len__),
    ):
        step()
    sw.average_grads(model, group)
    reference(**language.labelled(2, 9)).loss.backward()
    language.assert_same_gradients(model, reference)
    return tried


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_batch_size_finder(ranks, direction):
    assert ranks(2).run(find_the_batch_size, direction) == [[4, 3, 2]] * 2
