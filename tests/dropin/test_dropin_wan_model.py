"""The DiffSynth drop-in on the real Wan models. `make test-diffsynth` installs and runs them."""

import copy
import sys
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch

import seqweave as sw
from dropin_cases import draw
from seqweave.dropin import diffsynth as usp
from seqweave.ranks.agreement import round_number
from test_dropin_diffsynth import with_usp

pytest.importorskip("diffsynth")

from diffsynth.core.vram.layers import AutoWrappedModule
from diffsynth.models.wan_video_dit import WanModel
from diffsynth.models.wan_video_vace import VaceWanModel

WIDTHS = {"dim": 36, "num_heads": 3, "ffn_dim": 16, "eps": 1e-6, "patch_size": (1, 2, 2)}
GRIDS = {2: (1, 2, 1), 7: (7, 1, 1), 9: (1, 3, 3), 30: (2, 3, 5)}


class OlderWanModel(WanModel):
    """Gives the tokens and their grid, as the `forward` that it inherits still expects."""

    def patchify(self, x):
        x = super().patchify(x)
        return x.flatten(2).transpose(1, 2), x.shape[2:]


def build(kind, image=False):
    torch.manual_seed(0)
    sizes = {"in_dim": 5 if image else 3, "out_dim": 3, "text_dim": 8, "freq_dim": 8}
    model = kind(**WIDTHS, **sizes, num_layers=2, has_image_input=image)
    for name, parameter in model.named_parameters():
        if "norm_" in name:
            torch.nn.init.normal_(parameter, 1, 0.5)
    return model


def bound(model):
    for block in model.blocks:
        block.self_attn.forward = MethodType(usp.usp_attn_forward, block.self_attn)
    model.forward = MethodType(usp.usp_dit_forward, model)
    return model


def noise(*shape):
    return draw(len(shape), *shape, dtype=torch.float32) / 3


def inputs_of(tokens, image=False, batch=2):
    f, h, w = GRIDS[tokens]
    inputs = {
        "x": noise(batch, 3, f, 2 * h, 2 * w),
        "timestep": torch.tensor([992.0, 17.0][:batch]),
        "context": noise(batch, 4, 8),
    }
    if image:
        inputs |= {"y": noise(batch, 2, f, 2 * h, 2 * w), "clip_feature": noise(batch, 257, 1280)}
    return inputs


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def compare(group, output, model, expected, reference):
    close(output, expected)
    for result in output, expected:
        (result * noise(*result.shape)).sum().div(result.numel() ** 0.5).backward()
    sw.average_grads(model, group)
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(grad is not None for grad in grads.values())
    close(grads, {name: parameter.grad for name, parameter in reference.named_parameters()})


def trains(group, kind, tokens, image, options):
    model, reference = bound(build(kind, image)), build(OlderWanModel, image)
    inputs, runs = inputs_of(tokens, image), []
    model.blocks[0].register_forward_pre_hook(lambda block, args: runs.append(args[0].shape[1]))
    before = round_number(group)
    with (
        mock.patch("torch.cuda.empty_cache", side_effect=AssertionError),
        mock.patch(
            "torch.autograd.graph.save_on_cpu", wraps=torch.autograd.graph.save_on_cpu
        ) as cpu,
    ):
        output = model(**inputs, **options)
    assert round_number(group) == before + 1
    assert cpu.called == ("use_gradient_checkpointing_offload" in options)
    compare(group, output, model, reference(**inputs), reference)
    assert runs == [-(-tokens // group.size())] * (2 if options else 1)


@pytest.mark.parametrize("image", [False, True])
@pytest.mark.parametrize(
    "option", [None, "use_gradient_checkpointing", "use_gradient_checkpointing_offload"]
)
def test_output_and_gradients_equal_one_process(ranks, image, option):
    ranks(4).run(with_usp, trains, WanModel, 30, image, {option: True} if option else {})


@pytest.mark.parametrize("tokens", [2, 7, 9])
def test_few_tokens_and_the_older_patchify(ranks, tokens):
    options = {"use_gradient_checkpointing": True}
    ranks(4).run(with_usp, trains, OlderWanModel, tokens, False, options)


def data_parallel(world):
    usp.initialize_usp("cpu", 2)
    model, reference, inputs = bound(build(WanModel)), build(OlderWanModel), inputs_of(9)
    own = {name: x.chunk(2)[usp.get_data_parallel_rank()] for name, x in inputs.items()}
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(**own).square().mean().backward()
    reference(**inputs).square().mean().backward()
    close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_ddp_over_two_groups_of_two(ranks):
    ranks(4).run(with_usp, data_parallel)


@torch.no_grad()
def inference(group):
    model, reference, inputs = bound(build(WanModel)).eval(), build(OlderWanModel), inputs_of(7)
    expected = reference(**inputs)
    with mock.patch.object(usp, "checkpoint", side_effect=AssertionError):
        close(model(**inputs, use_gradient_checkpointing=True), expected)
    close(model(**inputs | {"timestep": inputs["timestep"].long()}), expected)

    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(**inputs)
    narrow = copy.deepcopy(model).bfloat16()
    halved = narrow(inputs["x"].bfloat16(), inputs["timestep"], inputs["context"].bfloat16())
    for output in mixed, halved:
        assert (output - expected).norm() < 0.02 * expected.norm()

    # VRAM management may leave a norm's weight on disk until the norm is called.
    for block in model.blocks:
        norm = block.self_attn.norm_q
        disk = {"weight": norm.weight.clone()}
        block.self_attn.norm_q = AutoWrappedModule(
            norm.to("meta"),
            *["disk"] * 6,
            computation_dtype=torch.float32,
            computation_device="cpu",
            disk_map=disk,
        )
    close(model(**inputs), expected)


def test_inference_with_integer_timesteps_low_precision_and_offloaded_norms(ranks):
    ranks(4).run(with_usp, inference)


def errors(group):
    model, odd = bound(build(WanModel, image=True)), group.rank() == 1
    with pytest.raises(ValueError, match="disagree on grid"):
        model(**inputs_of(7 if odd else 9, True))
    with pytest.raises(ValueError, match="disagree on context"):
        model(**inputs_of(7, True) | {"context": noise(2, 5, 8) + odd})
    with pytest.raises(ValueError, match="needs y"):
        model(**inputs_of(7, True) | ({"y": None} if odd else {}))
    with pytest.raises(ValueError, match="disagree on checkpointing"):
        model(**inputs_of(7, True), use_gradient_checkpointing=odd)
    del model.blocks[0].self_attn.forward
    with pytest.raises(AttributeError, match="self_attn of every block"):
        model(**inputs_of(7, True))


def test_bad_input_raises_on_every_rank(ranks):
    ranks(4).run(with_usp, errors)


def pipeline(group):
    from diffsynth.pipelines.wan_video import WanVideoPipeline, model_fn_wan_video

    def models():
        dit = build(WanModel)
        return torch.nn.ModuleDict({"dit": dit, "vace": VaceWanModel((0, 1), 4, **WIDTHS)})

    split, whole, inputs = models(), models(), inputs_of(30, batch=1)
    inputs |= {"latents": inputs.pop("x"), "vace_context": noise(1, 4, 2, 6, 10)}
    sys.modules["diffsynth.utils.xfuser"] = sys.modules["xfuser.core.distributed"] = usp
    WanVideoPipeline.enable_usp(SimpleNamespace(**split, dit2=None, vace2=None))
    output = model_fn_wan_video(
        **split, **inputs, use_unified_sequence_parallel=True, use_gradient_checkpointing=True
    )
    compare(group, output, split, model_fn_wan_video(**whole, **inputs), whole)


def test_diffsynths_own_pipeline_pads_the_shards_and_adds_vace(ranks):
    ranks(4).run(with_usp, pipeline)


def unseeded_noise(group):
    from diffsynth.pipelines.wan_video import WanVideoPipeline

    def noise_of(pipeline, seed):
        torch.manual_seed(seed)
        return pipeline.generate_noise((1, 4, 3), seed=None)

    pipeline, rank = WanVideoPipeline("cpu", torch.float32), group.rank()
    first, own = noise_of(pipeline, 0), noise_of(pipeline, rank)
    assert torch.equal(own, first) == (rank == 0), "a pipeline that is not split keeps its noise"
    pipeline.dit = build(WanModel)
    sys.modules["diffsynth.utils.xfuser"] = usp
    pipeline.enable_usp()
    assert torch.equal(noise_of(pipeline, rank), first)


def test_with_no_seed_the_pipeline_starts_from_the_first_ranks_noise(ranks):
    ranks(2).run(with_usp, unseeded_noise)


def speech_to_video(group):
    from diffsynth.models.wan_video_dit_s2v import WanS2VModel
    from diffsynth.pipelines.wan_video import WanVideoPipeline, model_fn_wans2v

    torch.manual_seed(0)
    sizes = {"in_dim": 3, "out_dim": 3, "text_dim": 8, "freq_dim": 8, "cond_dim": 3}
    audio = {"audio_dim": 4, "num_audio_token": 2, "audio_inject_layers": [0]}
    whole = WanS2VModel(**WIDTHS, **sizes, **audio, num_layers=2)
    split = copy.deepcopy(whole)
    inputs = {
        "latents": noise(1, 3, 3, 8, 8),
        "timestep": torch.tensor([992.0]),
        "context": noise(1, 5, 8),
        "audio_embeds": noise(1, 25, 4, 8),
        "motion_latents": noise(1, 16, 19, 8, 8),
        "s2v_pose_latents": None,
    }
    sys.modules["diffsynth.utils.xfuser"] = sys.modules["xfuser.core.distributed"] = usp
    WanVideoPipeline.enable_usp(SimpleNamespace(dit=split, dit2=None, vace=None, vace2=None))
    output = model_fn_wans2v(split, **inputs, use_unified_sequence_parallel=True)
    compare(group, output, split, model_fn_wans2v(whole, **inputs), whole)


def test_diffsynths_own_speech_to_video(ranks):
    ranks(4).run(with_usp, speech_to_video)
