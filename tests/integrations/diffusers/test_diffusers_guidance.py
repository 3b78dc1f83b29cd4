"""Guidance passes side by side on a 2-D mesh, against one process."""

import copy
import functools
import types
from unittest import mock

import diffusers
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import diffusers_pipelines as pipelines
import seqweave as sw
from diffusers_models import assert_near
from diffusers_pipelines import STEPS, counting_samples, mesh_of
from seqweave.integrations.diffusers import lanes
from seqweave.integrations.diffusers.pending import Backlog
from seqweave.integrations.installed import split_of


def _compare(pipe, run, mesh, **keywords):
    """Gives the batches that this rank ran, and the gathers, in a call after the first."""
    expected = run(pipe, **keywords)
    sw.parallelize(pipe, mesh)
    assert_near(run(pipe, **keywords), expected)
    transformers = pipe.transformer, getattr(pipe, "transformer_2", None)
    with (
        counting_samples(*transformers) as seen,
        mock.patch.object(lanes, "all_gather", wraps=lanes.all_gather) as gather,
    ):
        got = run(pipe, **keywords)
    assert type(got) is torch.Tensor
    assert_near(got, expected)
    return seen, gather.call_count


def _one_pass_each(group):
    both = functools.partial(pipelines.wan, two_transformers=True)
    calls_twice = both, pipelines.flux, pipelines.qwen_image
    for make in *calls_twice, pipelines.ltx, pipelines.cogvideox, pipelines.sd3:
        assert _compare(*make(), mesh_of(2, 1)) == ([1] * STEPS, STEPS), make


def test_each_lane_runs_one_pass_with_one_gather_a_step(ranks):
    ranks(2).run(_one_pass_each)


def _end_guidance(pipe, step, timestep, values):
    if step == 1:
        pipe._guidance_scale = 1.0
    return values


def _uneven_work(group):
    mesh, rank = mesh_of(2, 1), group.rank()
    with pytest.warns(UserWarning, match="no two passes"):
        assert _compare(*pipelines.wan(), mesh, guidance_scale=1)[0] == [[1] * STEPS, []][rank]
    seen, _ = _compare(*pipelines.wan(), mesh, callback_on_step_end=_end_guidance)
    assert len(seen) == [STEPS, 2][rank]
    assert _compare(*pipelines.wan(3), mesh) == ([[2, 1], [1, 2]][rank] * STEPS, STEPS)
    assert _compare(*pipelines.ltx(3), mesh, guidance_scale=1)[0] == [2 - rank] * STEPS
    third = {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 0.6}
    assert len(_compare(*pipelines.sd3(), mesh, **third)[0]) == [STEPS + 2, STEPS][rank]


def test_no_guidance_some_steps_odd_batches_and_three_passes(ranks):
    ranks(2).run(_uneven_work)


def _scale_by_place(module, args, x):
    return x * torch.arange(1, len(x) + 1).view(-1, 1, 1)


def _mixed_samples(group):
    pipe, run = pipelines.ltx()
    sw.parallelize(pipe, mesh_of(2, 1))
    run(pipe)
    # Far too slight for a comparison of values to notice.
    pipe.transformer.proj_out.register_forward_hook(lambda _, __, x: x + 1e-7 * x.mean(0))
    run(pipe)
    with counting_samples(pipe.transformer) as seen:
        run(pipe)
    assert seen == [[2] * STEPS, []][group.rank()]

    pipe, run = pipelines.ltx()
    pipe.transformer.proj_out.register_forward_hook(_scale_by_place)
    _compare(pipe, run, mesh_of(2, 1))


def test_a_batch_stays_whole_if_its_samples_are_not_independent(ranks):
    ranks(2).run(_mixed_samples)


def _caches(group):
    skipping = diffusers.PyramidAttentionBroadcastConfig(2, None, None, (-1, 1001))
    for config in diffusers.FirstBlockCacheConfig(threshold=10), skipping:
        for make, batches in (pipelines.wan, [[1], [1]]), (pipelines.ltx, [[2], []]):
            pipe, run = make()
            uncached = run(pipe)
            pipe.transformer.enable_cache(config)
            assert not torch.allclose(run(pipe), uncached, atol=1e-3)
            assert _compare(pipe, run, mesh_of(2, 1))[0] == batches[group.rank()] * STEPS

    pipe, run = pipelines.wan()
    calls = []

    def forward(model, *args, **kwargs):
        calls.append(None)
        return (type(model).forward(model, *args, **kwargs)[0] * (1 + len(calls) % 2),)

    pipe.transformer.forward = types.MethodType(forward, pipe.transformer)
    _compare(pipe, run, mesh_of(2, 1))


def test_step_caches_keep_their_state_on_one_lane(ranks):
    ranks(2).run(_caches)


def _draw(*_):
    torch.rand(())


def _overwrite(model, args, kwargs):
    kwargs["hidden_states"].neg_()


def _refusals(group):
    mesh = mesh_of(2, 1)
    pipe, run = pipelines.wan()
    expected = run(pipe)
    with pytest.raises(ValueError, match=r"guidance by sequence, but this one has shape \(1, 2, 1"):
        sw.parallelize(pipe, mesh_of(1, 2, 1))
    with pytest.raises(ValueError, match="Only a diffusers pipeline takes two"):
        sw.parallelize(pipe.transformer, mesh)
    with pytest.raises(ValueError, match="disagree on guidance lanes"):
        run(sw.parallelize(pipe, [mesh, mesh_of(1, 2)][group.rank()]))

    sw.parallelize(pipe, mesh)
    for hook, message in [
        (_draw, "draws random numbers"),
        (_overwrite, "changes its arguments"),
    ]:
        hooked = pipe.transformer.register_forward_pre_hook(hook, with_kwargs=True)
        with hooked, pytest.raises(ValueError, match=message):
            run(pipe)
    with pytest.raises(ValueError, match="callback cannot call the denoiser"):
        run(pipe, callback_on_step_end=(lambda *_: pipe.transformer()) if group.rank() else None)
    assert_near(run(copy.deepcopy(pipe)), expected)

    pipe.transformer = pipelines.wan_transformer([1, -1][group.rank()])
    with pytest.raises(ValueError, match="disagree on 1 weights"):
        run(pipe)
    pipe.transformer = fully_shard(pipelines.wan_transformer(), mesh=mesh_of(2))
    with pytest.raises(ValueError, match="ranks that run different guidance passes"):
        run(pipe)


def test_what_cannot_run_side_by_side_is_refused_on_every_rank(ranks):
    ranks(2).run(_refusals)


def _fail(*_, **__):
    raise KeyError("planted")


def _two_by_two(group):
    mesh = mesh_of(2, 2)
    assert _compare(*pipelines.ltx(), mesh) == ([1] * STEPS, STEPS)
    pipe, run = pipelines.wan()
    pipe.transformer.train()  # in which a split forward swaps the generators
    expected = run(pipe)
    assert _compare(pipe, run, mesh, output_type="pt") == ([1] * STEPS, STEPS)
    assert (split_of(pipe.transformer).size, split_of(pipe.vae).size) == (2, 4)

    for target, method in (pipe.scheduler, "step"), (pipe.transformer.proj_out, "_call_impl"):
        planted = _fail if group.rank() == 3 else getattr(target, method)
        raises = pytest.raises((KeyError, sw.PeerError), match="planted")
        with mock.patch.object(target, method, planted), raises:
            run(pipe)
    assert_near(run(pipe), expected)

    replicas = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("dp", "cfg", "sp"))
    scale = 2 + replicas["dp"].get_local_rank()
    assert _compare(*pipelines.wan(), replicas["cfg", "sp"], guidance_scale=scale)[1] == STEPS


def test_guidance_by_sequence_with_failures_and_in_part_of_a_mesh(ranks):
    ranks(4).run(_two_by_two)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_is_awaited_only_when_its_values_are_needed(mode):
    fetch = mock.Mock()
    backlog = Backlog(fetch)
    with mode():
        x, offset = torch.arange(6.0).view(2, 3), torch.ones(2)
        first, second = backlog.promise(1, lambda: x), backlog.promise(2, lambda: -x)
        derived = offset - 2 * first[:, :2].float()
        offset.zero_()
        with pytest.raises(ValueError, match="cannot hand a denoiser's result"):
            torch.as_tensor(first, dtype=torch.float64)
        fetch.assert_not_called()
        assert torch.equal(derived + second[:, 1:], 1 - 2 * x[:, :2] - x[:, 1:])
    fetch.assert_called_once()
    assert type(first) is type(derived) is torch.Tensor
