"""A quick part of the census of diffusers' models."""

import pytest
import torch

from benchmarks.census.compare import compare

pytest.importorskip("diffusers")
from benchmarks.census import diffusion

TRANSFORMERS = [
    "ChromaTransformer2DModel",
    "ChronoEditTransformer3DModel",
    "CogVideoXTransformer3DModel",
    "CogVideoXTransformer3DModel, with RoPE",
    "HunyuanVideo15Transformer3DModel",
    "PixArtTransformer2DModel",
    "SD3ControlNetModel",
    "SD3Transformer2DModel, with dual attention",
    "SanaTransformer2DModel",
    "SkyReelsV2Transformer3DModel",
    "ZImageTransformer2DModel",
]
VAES = ["", "CogVideoX", "Cosmos", "HunyuanVideo", "LTXVideo", "Mochi", "QwenImage"]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_is_exact_and_split(ranks, name):
    verdict, _, detail = ranks(2).run(diffusion.transformer, name)[0]
    assert verdict == "split" and "attention" not in detail, detail


@pytest.mark.parametrize("name", VAES)
def test_a_vae_is_exact_and_gathers_only_its_result(ranks, name):
    verdict, _, detail = ranks(2).run(diffusion.vae, f"AutoencoderKL{name}")[0]
    assert (verdict, detail) == ("split", "")


def _planted(group):
    tiny = diffusion.TRANSFORMERS["PixArtTransformer2DModel"]

    def run(model):
        return model(**tiny.inputs())[0] * (1.01 if "_seqweave" in vars(model) else 1)

    def run_with_a_wrong_gradient(model):
        output = model(**tiny.inputs())[0]
        return output + ("_seqweave" in vars(model)) * 0.01 * (output - output.detach())

    with torch.random.fork_rng():
        return [compare(tiny.build(), f, group).verdict for f in (run, run_with_a_wrong_gradient)]


def test_the_census_sees_an_error_of_one_percent(ranks):
    assert ranks(2).run(_planted)[0] == ["WRONG", "WRONG"]
