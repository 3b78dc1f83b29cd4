"""Swapped components, callbacks and modular pipelines, against one process."""

import functools
import gc
import weakref
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.models.controlnets import FluxMultiControlNetModel

import diffusers_pipelines as pipelines
import seqweave as sw
from diffusers_models import assert_near
from diffusers_pipelines import STEPS, counting_samples, mesh_of, wan_transformer
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.noise import first_ranks_noise
from seqweave.integrations.installed import split_of

both_ways = pytest.mark.parametrize("shape", [(2,), (2, 1)], ids=["sequence", "guidance"])


def _swaps(group):
    (stock, run), (pipe, _) = pipelines.wan(), pipelines.wan()
    sw.parallelize(pipe, group)
    run(pipe)
    old, pipe.transformer, stock.transformer = pipe.transformer, *map(wan_transformer, (-1, -1))
    assert split_of(pipe.transformer) and not split_of(old)
    assert_near(run(pipe), run(stock))

    gone = weakref.ref(pipe.transformer)
    pipe.register_modules(transformer=old)
    gc.collect()
    assert split_of(old) and gone() is None

    run(pipe)
    if group.rank():
        pipe.transformer = wan_transformer(-1)
    with pytest.raises(ValueError, match="disagree on"):
        run(pipe)
    pipe.transformer = wan_transformer()
    pipe.controlnet = torch.nn.Linear(1, 1, bias=False)  # one that is left whole
    pipe.controlnet.weight.data.fill_(group.rank())
    with pytest.raises(ValueError, match="controlnet: ranks 0 and 1 disagree on 1 weights"):
        run(pipe)
    pipe.controlnet = None
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0 + group.rank())
    with pytest.raises(ValueError, match=r"disagree on components\.scheduler\.shift"):
        run(pipe)
    assert not split_of(sw.unparallelize(pipe).transformer)


def test_a_swapped_component_is_split_and_the_old_one_released(ranks):
    ranks(2).run(_swaps)


def _chosen_parts(group):
    """Wan's transformer stands in for each component, since it can be split."""
    pipe, _ = pipelines.wan()
    nets = [wan_transformer(), wan_transformer()]
    pipe.controlnet, pipe.text_encoder = FluxMultiControlNetModel(nets), wan_transformer()
    sw.parallelize(pipe, group)
    assert all(map(split_of, nets))
    assert not split_of(pipe.controlnet) and not split_of(pipe.text_encoder)
    pipe.controlnet = nets[0]
    assert split_of(nets[0]) and not split_of(nets[1])


def test_controlnets_are_split_and_encoders_are_not(ranks):
    ranks(2).run(_chosen_parts)


def _interrupt(pipe, step, timestep, values):
    assert not pipe.interrupt and "prompt_embeds" in values
    pipe._interrupt = step == 1
    return values


def _halve(pipe, step, timestep, values):
    return {"latents": values["latents"] / 2} if step == STEPS - 1 else {}


def _halve_in_place(pipe, step, timestep, values):
    values["latents"] /= 2
    return {}


def _rescale(pipe, step, timestep, values):
    pipe._guidance_scale = 2.0
    return {}


def _draw(*_):
    torch.rand(())
    return {}


def _raise(*_):
    raise KeyError("planted")


def _callbacks(group, shape):
    (stock, run), (pipe, _) = pipelines.wan(), pipelines.wan()
    sw.parallelize(pipe, mesh_of(*shape))

    def on_last_rank(**keywords):
        return run(pipe, **keywords if group.rank() else {})

    for callback, message in [
        (_halve, "disagree on latents"),
        (_halve_in_place, "disagree on latents"),
        (_rescale, r"disagree on pipeline\._guidance_scale"),
        (_draw, "disagree on the global generators"),
        (lambda *args: pipe.vae.decode(args[-1]["latents"]), "different seqweave calls"),
        (_raise, "planted"),
    ]:
        with pytest.raises((ValueError, KeyError, sw.PeerError), match=message):
            on_last_rank(callback_on_step_end=callback)
    assert_near(run(pipe, callback_on_step_end=_halve), run(stock, callback_on_step_end=_halve))

    stop = {"callback_on_step_end": _interrupt}
    stop["callback_on_step_end_tensor_inputs"] = ["prompt_embeds"]
    stopped = run(stock, **stop)
    assert not torch.allclose(stopped, run(stock))
    assert_near(on_last_rank(**stop), stopped)

    def step_and_signal(*args, step=pipe.scheduler.step, **kwargs):  # with no callback anywhere
        pipe._interrupt = group.rank() == 1 and pipe.scheduler.step_index == 1
        return step(*args, **kwargs)

    if group.rank():
        pipe.transformer.register_forward_pre_hook(lambda *_: _raise() if pipe.interrupt else None)
    with mock.patch.object(pipe.scheduler, "step", step_and_signal):
        assert_near(run(pipe), stopped)


@both_ways
def test_a_callback_on_one_rank_stops_all_or_raises_on_all(ranks, shape):
    ranks(2).run(_callbacks, shape)


def _older_callbacks(group):
    pipe, run = pipelines.pixart()
    expected, steps = run(pipe), []
    sw.parallelize(pipe, mesh_of(2, 1))
    watch = {"callback": lambda step, *_: steps.append(step), "callback_steps": 2}
    assert_near(run(pipe, **watch if group.rank() else {}), expected)
    assert steps == [[], [0, 2]][group.rank()]
    with pytest.raises(ValueError, match="disagree on latents"):
        run(pipe, callback=(lambda *args: args[-1].neg_()) if group.rank() else None)


def test_the_older_kind_of_callback_on_one_rank(ranks):
    ranks(2).run(_older_callbacks)


def _look(pipe, step, timestep, values):
    assert type(values["latents"]) is torch.Tensor


def _modular(group, shape):
    (stock, run), (pipe, _) = pipelines.modular_wan(), pipelines.modular_wan()
    sw.parallelize(pipe, mesh_of(*shape))
    for each in stock, pipe:
        each.update_components(transformer=wan_transformer())
    assert split_of(pipe.transformer)
    skip = diffusers.LayerSkipConfig([0], fqn="blocks")
    for guider, passes in [
        (functools.partial(diffusers.ClassifierFreeGuidance, stop=0.5), [4, 2]),
        (diffusers.AdaptiveProjectedGuidance, [4, 4]),
        (functools.partial(diffusers.SkipLayerGuidance, 3, 2, 0, 1, None, skip), [7, 4]),
    ]:
        for each in stock, pipe:
            each.update_components(guider=guider())
        with counting_samples(pipe.transformer) as seen:
            expected = run(stock)
            assert_near(run(pipe), expected)
            seen.clear()
            watch = _look if group.rank() else None
            assert_near(run(pipe, callback_on_step_end=watch), expected)
        assert len(shape) == 1 or len(seen) == passes[group.rank()]


@both_ways
def test_modular_pipeline_with_guiders(ranks, shape):
    ranks(2).run(_modular, shape)


def _noise_after_a_failure(group):
    torch.manual_seed(0)
    with pytest.raises(KeyError), first_ranks_noise(Split(group), torch.device("cpu")):
        torch.rand(1 + group.rank())
        raise KeyError
    return torch.rand(3).tolist()


def test_generators_stay_in_step_wherever_each_rank_fails(ranks):
    first, second = ranks(2).run(_noise_after_a_failure)
    assert first == second
