"""Wan's VAE and pipeline, against one process."""

import copy
import inspect

import pytest
import torch

import seqweave as sw
from seqweave.integrations.installed import split_of
from seqweave.ranks.agreement import round_number
from seqweave.sharded.tensor import local

models = pytest.importorskip("diffusers_models")
diffusers = pytest.importorskip("diffusers")

VAE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
VAE |= {"temperal_downsample": [True, True], "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}


def wan_2_1():
    return diffusers.AutoencoderKLWan(**VAE, scale_factor_spatial=4), None


def wan_2_2():
    residual = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    return diffusers.AutoencoderKLWan(**VAE, **residual, scale_factor_spatial=8), None


def _encode(vae, video):
    return [vae.encode(video).latent_dist.parameters]


def _decode(vae, latents):
    return [vae.decode(latents).sample]


def _matches_one_process(group, make, extra_rows):
    vae, reference, _ = models.with_reference(group, make)
    scale, rows = vae.spatial_compression_ratio, []
    vae.decoder.norm_out.register_forward_pre_hook(lambda _, x: rows.append(local(x[0]).shape[-2]))
    video = torch.randn(1, 3, 5, 5 * scale + extra_rows, 2 * scale)
    models.assert_same_step(vae, reference, video, group, _encode)
    models.assert_same_step(vae, reference, torch.randn(2, 4, 2, 5, 2), group, _decode)
    assert rows == [4 * sw.shard_sizes(5, group.size())[group.rank()]] * 2

    rounds = round_number(group)
    _decode(vae, torch.ones(1, 4, 2, 5, 2))
    assert round_number(group) == rounds + 1


@pytest.mark.parametrize(
    ("size", "make", "extra_rows"), [(2, wan_2_1, 3), (3, wan_2_2, 0), (4, wan_2_1, 0)]
)
def test_vae_matches_one_process(ranks, size, make, extra_rows):
    ranks(size).run(_matches_one_process, make, extra_rows)


@torch.no_grad()
def _tiles_and_slices(group):
    vae, reference, _ = models.with_reference(group, wan_2_1)
    for module in vae, reference:
        module.enable_tiling(16, 16, 12, 12)  # The last tiles have fewer rows than there are ranks.
        module.enable_slicing()
    for run, x in (_encode, torch.randn(2, 3, 5, 28, 8)), (_decode, torch.randn(2, 4, 2, 7, 2)):
        models.assert_near(run(vae, x), run(reference, x))

    if group.rank() == 1:
        vae.disable_tiling()
    with pytest.raises(ValueError, match="disagree on use_tiling"):
        _decode(vae, x)


def test_vae_tiles_and_slices(ranks):
    ranks(3).run(_tiles_and_slices)


@torch.no_grad()
def _vae_copied_and_undone(group):
    vae, reference, _ = models.with_reference(group, wan_2_1)
    latents = torch.randn(1, 4, 1, 3, 2)
    with pytest.raises(ValueError, match=r"decode: ranks disagree on z"):
        _decode(vae, latents + group.rank())
    twin = copy.deepcopy(vae)
    vae.decode = torch.no_grad()(vae.decode)  # as users wrap it in torch.compile
    sw.unparallelize(vae)
    own = latents + group.rank()
    assert torch.equal(_decode(vae, own)[0], _decode(reference, own)[0])
    vae.decoder.conv_in.weight.zero_()
    models.assert_near(_decode(twin, latents), _decode(reference, latents))


def test_vae_is_checked_copied_and_undone(ranks):
    ranks(2).run(_vae_copied_and_undone)


def _pipeline(stochastic=False):
    first, second = models.build(models.wan)[0], models.build(models.wan)[0]
    second.proj_out.weight.data.neg_()
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=first,
        transformer_2=second,
        boundary_ratio=0.6,
        vae=models.build(wan_2_1)[0],
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=stochastic),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _generate(pipe, **keywords):
    text = torch.linspace(-1, 1, 40).view(1, 5, 8)
    sizes = {"height": 48, "width": 16, "num_frames": 5, "num_inference_steps": 3}
    prompts = {"prompt_embeds": text, "negative_prompt_embeds": -text}
    return pipe(**prompts | sizes | {"output_type": "pt"} | keywords).frames


def _seeds(group):
    stock, pipe = _pipeline(stochastic=True), sw.parallelize(_pipeline(stochastic=True), group)
    assert all(split_of(part) for part in (pipe.transformer, pipe.transformer_2, pipe.vae))
    for output_type in "pt", "latent":  # Nothing after the scheduler would see the last noise.
        torch.manual_seed(0)
        expected, after = _generate(stock, output_type=output_type), torch.get_rng_state()
        before = torch.manual_seed(group.rank()).get_state()
        models.assert_near(_generate(pipe, output_type=output_type), expected)
        assert torch.equal(torch.get_rng_state(), before if group.rank() else after)

    with pytest.raises(ValueError, match=r"disagree on generator: .*seed 0.*seed 1"):
        _generate(pipe, generator=torch.Generator().manual_seed(group.rank()))
    with pytest.raises(ValueError, match="disagree on num_inference_steps"):
        _generate(pipe, num_inference_steps=2 + group.rank())
    _generate(pipe, callback_on_step_end=None if group.rank() else lambda *_: {})


def test_ranks_with_different_seeds_make_the_first_ranks_video_or_raise(ranks):
    ranks(2).run(_seeds)


def _pipeline_undone(group):
    pipe = sw.parallelize(_pipeline(), group)
    assert inspect.signature(pipe.__call__) == inspect.signature(_pipeline().__call__)
    twin = copy.deepcopy(pipe)
    sw.unparallelize(sw.parallelize(pipe, group, chunks=2))
    assert type(pipe) is diffusers.WanPipeline
    assert not any(split_of(part) for part in pipe.components.values())
    got, expected = (_generate(p, generator=torch.Generator().manual_seed(3)) for p in (twin, pipe))
    models.assert_near(got, expected)
    assert split_of(twin.vae) and split_of(twin.transformer)

    earlier = split_of(sw.parallelize(pipe.transformer, group))
    pipe.transformer_2 = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="finds no blocks in Linear"):
        sw.parallelize(pipe, group)
    assert split_of(pipe.transformer) is earlier and not split_of(pipe.vae) and not split_of(pipe)


def test_pipeline_is_copied_undone_and_left_alone_by_a_failure(ranks):
    ranks(2).run(_pipeline_undone)
